#include "ops/operands.h"
#include "ops/ops.h"

namespace guardbit {
namespace {

using detail::kernels;

// The axes [first, last) that a reduction folds, and the shape that it leaves.
struct Fold {
  int first, last;
  Shape result;

  static Fold all(const Tensor& x) { return {0, x.rank(), {}}; }
  static Fold along(const Tensor& x, int axis) {
    axis = x.resolve_axis(axis);
    Shape result = x.shape();
    result[axis] = 1;
    return {axis, axis + 1, result};
  }
  int64_t length(const Shape& s) const {
    return element_count({s.begin() + first, s.begin() + last});
  }
};

Tensor reduce(const Tensor& x, const Fold& fold, const Format& format, bool maximum = false,
              double divisor = 1) {
  if (x.count() == 0) return Tensor::zeros(fold.result, format, x.device());
  const Tensor in = x.contiguous();
  const Shape& s = x.shape();
  Tensor out = Tensor::empty(fold.result, format, x.device());
  kernels(x).reduce({in.array(), out.array(), element_count({s.begin(), s.begin() + fold.first}),
                     fold.length(s), element_count({s.begin() + fold.last, s.end()}), maximum,
                     divisor});
  return out;
}

Tensor widened(const Tensor& x) { return x.to(wide_for(x.format())); }

void require_elements(std::string_view op, const Tensor& x, const Fold& fold) {
  if (fold.length(x.shape()) == 0) {
    refuse("{}: the shape {} gives it no elements.", op, to_string(x.shape()));
  }
}

Tensor total(std::string_view name, const Tensor& x, const Fold& fold, double divisor) {
  const auto forward = [=](const Call& c) {
    return Tensors{reduce(c.inputs[0], fold, c.output, false, divisor)};
  };
  const auto gradient = [divisor, shape = x.shape()](const Call& c) {
    return Tensors{(widened(c.dy) / divisor).to(*c.wanted[0]).broadcast(shape)};
  };
  return apply({.name = name, .forward = forward, .gradient = gradient},
               {{x, Role::compute, false}})[0];
}

Tensor average(const Tensor& x, const Fold& fold) {
  require_elements("mean", x, fold);
  return total("mean", x, fold, double(fold.length(x.shape())));
}

Tensor maximum(const Tensor& x, const Fold& fold) {
  require_elements("max", x, fold);
  const auto forward = [=](const Call& c) {
    return Tensors{reduce(c.inputs[0], fold, c.output, true)};
  };
  const auto gradient = [=](const Call& c) {
    const Tensor in = widened(c.inputs[0]);
    const Tensor hits = equal(in, reduce(in, fold, in.format(), true));
    return Tensors{hits * (c.dy / reduce(hits, fold, in.format()))};
  };
  return apply({.name = "max", .forward = forward, .gradient = gradient}, {{x}})[0];
}

Tensor normalise(const Tensor& x, bool log, const Format& format) {
  const Tensor in = x.contiguous();
  Tensor out = detail::empty_like(x, format);
  if (x.count() > 0) {
    kernels(x).softmax({in.array(), out.array(), x.count() / x.size(-1), x.size(-1), log});
  }
  return out;
}

Tensor softmax_op(const Tensor& x, bool log) {
  x.resolve_axis(-1);
  const auto forward = [log](const Call& c) {
    return Tensors{normalise(c.inputs[0], log, c.output)};
  };
  // The probabilities are computed again, wide: the rounded ones no longer sum to 1.
  const auto gradient = [log](const Call& c) {
    const Tensor dy = widened(c.dy);
    const Tensor p = normalise(c.inputs[0], false, dy.format());
    return Tensors{log ? dy - p * sum(dy, -1) : p * (dy - sum(dy * p, -1))};
  };
  return apply({.name = log ? "log_softmax" : "softmax", .forward = forward, .gradient = gradient},
               {{x}})[0];
}

}  // namespace

Tensor detail::sum_to(const Tensor& x, const Shape& shape, const Format& format) {
  Tensor partial = x;
  const int added = x.rank() - int(shape.size());
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) != (axis < added ? 1 : shape[axis - added])) {
      partial = reduce(partial, Fold::along(partial, axis), wide_for(format));
    }
  }
  return partial.reshaped(shape).to(format);
}

Tensor sum(const Tensor& x) { return total("sum", x, Fold::all(x), 1); }
Tensor sum(const Tensor& x, int axis) { return total("sum", x, Fold::along(x, axis), 1); }
Tensor mean(const Tensor& x) { return average(x, Fold::all(x)); }
Tensor mean(const Tensor& x, int axis) { return average(x, Fold::along(x, axis)); }
Tensor max(const Tensor& x) { return maximum(x, Fold::all(x)); }
Tensor max(const Tensor& x, int axis) { return maximum(x, Fold::along(x, axis)); }
Tensor softmax(const Tensor& x) { return softmax_op(x, false); }
Tensor log_softmax(const Tensor& x) { return softmax_op(x, true); }

}  // namespace guardbit
