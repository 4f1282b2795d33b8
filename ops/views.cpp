// Ops that move elements, and compute nothing but the sum of those that meet.

#include <algorithm>
#include <numeric>

#include "ops/operands.h"
#include "ops/ops.h"
#include "ops/transformer.h"

namespace guardbit {
namespace {

using detail::index_data;
using detail::kernels;

template <class Forward, class Gradient>
Tensor view(std::string_view name, const Tensor& x, const Forward& forward,
            const Gradient& gradient) {
  return apply({.name = name,
                .output = Role::stored,
                .forward = [=](const Call& c) { return Tensors{forward(c.inputs[0])}; },
                .gradient = [=](const Call& c) { return Tensors{gradient(c.dy, *c.wanted[0])}; },
                .kind = OpKind::view},
               {{x, Role::stored, false}})[0];
}

// Each row of the result sums its terms in the order of their places, on any device.
Tensor scatter(const Tensor& dy, const std::vector<int32_t>& indices, const Shape& shape,
               const Format& format) {
  Tensor out = Tensor::zeros(shape, format, dy.device());
  if (dy.count() == 0) return out;
  std::vector<int32_t> order(indices.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int32_t a, int32_t b) { return indices[a] < indices[b]; });
  std::vector<int32_t> targets;
  std::vector<int32_t> starts;
  for (int32_t i = 0; i < std::ssize(order); ++i) {
    if (i > 0 && indices[order[i]] == targets.back()) continue;
    targets.push_back(indices[order[i]]);
    starts.push_back(i);
  }
  starts.push_back(int32_t(order.size()));

  const Tensor in = dy.contiguous();
  const Tensors lists{Tensor::indices(targets, dy.device()), Tensor::indices(starts, dy.device()),
                      Tensor::indices(order, dy.device())};
  kernels(dy).scatter_rows({in.array(), out.array(), index_data(lists[0]), index_data(lists[1]),
                            index_data(lists[2]), std::ssize(targets), shape[1]});
  return out;
}

void check_rows(std::string_view name, const Tensor& table, std::span<const int32_t> indices) {
  if (table.rank() != 2) refuse("{}: {} is not a matrix.", name, to_string(table.shape()));
  if (table.format() == int32) detail::require_floating(name, {table});
  for (const int32_t index : indices) {
    if (index < 0 || index >= table.size(0)) {
      refuse("{}: the index {} is outside a table of {} rows.", name, index, table.size(0));
    }
  }
}

Tensor rows_of(std::string_view name, const Tensor& table, std::span<const int32_t> indices,
               Role output) {
  check_rows(name, table, indices);
  const std::vector<int32_t> rows(indices.begin(), indices.end());
  const auto forward = [rows](const Call& c) {
    const Tensor from = detail::as_rows(c.inputs[0]);
    const Tensor list = Tensor::indices(rows, from.device());
    const Tensor out = Tensor::empty({list.count(), from.size(1)}, c.output, from.device());
    if (out.count() > 0 && from.format().storage == Storage::packed) {
      from.device().unpack({from.array(), out.size(0), out.size(1), out.array(), index_data(list)});
    } else if (out.count() > 0) {
      kernels(from).gather_rows(
          {detail::matrix(from), index_data(list), list.count(), out.array()});
    }
    return Tensors{out};
  };
  const auto gradient = [rows, shape = table.shape()](const Call& c) {
    return Tensors{scatter(c.dy, rows, shape, *c.wanted[0])};
  };
  return apply({.name = name,
                .output = output,
                .forward = forward,
                .gradient = gradient,
                .kind = output == Role::stored ? OpKind::view : OpKind::other},
               {{table, Role::stored, false}})[0];
}

}  // namespace

Tensor reshape(const Tensor& x, Shape shape) {
  const auto unknown = std::find(shape.begin(), shape.end(), -1);
  if (unknown != shape.end() && element_count(shape) < 0) {
    *unknown = x.count() / -element_count(shape);
  }
  return view(
      "reshape", x, [shape](const Tensor& in) { return in.reshaped(shape); },
      [before = x.shape()](const Tensor& dy, const Format&) { return dy.reshaped(before); });
}

Tensor transpose(const Tensor& x, int first, int second) {
  return view(
      "transpose", x, [=](const Tensor& in) { return in.transposed(first, second); },
      [=](const Tensor& dy, const Format&) { return dy.transposed(first, second); });
}

Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end) {
  return view(
      "slice", x, [=](const Tensor& in) { return in.sliced(axis, begin, end); },
      [=, whole = x.shape()](const Tensor& dy, const Format& format) {
        Tensor dx = Tensor::zeros(whole, format, dy.device());
        dx.sliced(axis, begin, end).assign(dy);
        return dx;
      });
}

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  return view(
      "broadcast_to", x, [shape](const Tensor& in) { return in.broadcast(shape); },
      [before = x.shape()](const Tensor& dy, const Format& format) {
        return detail::sum_to(dy, before, format);
      });
}

Tensor concatenate(const Tensors& parts, int axis) {
  if (parts.empty()) refuse("concatenate: it needs at least one tensor.");
  axis = parts[0].resolve_axis(axis);
  Shape shape = parts[0].shape();
  std::vector<int64_t> starts{0};
  std::vector<Input> inputs;
  for (const Tensor& part : parts) {
    if (part.rank() == parts[0].rank()) shape[axis] = part.size(axis);
    if (part.shape() != shape) {
      refuse("concatenate: {} and {} differ outside axis {}.", to_string(parts[0].shape()),
             to_string(part.shape()), axis);
    }
    starts.push_back(starts.back() + part.size(axis));
    inputs.push_back({part, Role::compute, false});
  }
  shape[axis] = starts.back();
  const auto forward = [=](const Call& c) {
    const Tensor out = Tensor::empty(shape, c.output, c.inputs[0].device());
    for (size_t i = 0; i < c.inputs.size(); ++i) {
      out.sliced(axis, starts[i], starts[i + 1]).assign(c.inputs[i]);
    }
    return Tensors{out};
  };
  const auto gradient = [=](const Call& c) {
    Tensors pieces;
    for (size_t i = 0; i + 1 < starts.size(); ++i) {
      pieces.push_back(c.dy.sliced(axis, starts[i], starts[i + 1]));
    }
    return pieces;
  };
  return apply(
      {.name = "concatenate", .forward = forward, .gradient = gradient, .kind = OpKind::view},
      inputs)[0];
}

Tensor take_rows(const Tensor& x, std::span<const int32_t> indices) {
  return rows_of("take_rows", x, indices, is_floating(x.format()) ? Role::stored : Role::compute);
}

Tensor scatter_add(const Tensor& x, std::span<const int32_t> indices, const Tensor& rows) {
  check_rows("scatter_add", x, indices);
  if (rows.shape() != Shape{std::ssize(indices), x.size(1)}) {
    refuse("scatter_add: {} is not a row of {} for each of {} indices.", to_string(rows.shape()),
           to_string(x.shape()), indices.size());
  }
  const std::vector<int32_t> targets(indices.begin(), indices.end());
  const auto forward = [targets](const Call& c) {
    const Tensor& start = c.inputs[0];
    return Tensors{
        (start + scatter(c.inputs[1], targets, start.shape(), wide_for(c.output))).to(c.output)};
  };
  const auto gradient = [targets](const Call& c) {
    return Tensors{c.dy, c.wanted[1] ? take_rows(c.dy, targets) : Tensor()};
  };
  return apply({.name = "scatter_add", .forward = forward, .gradient = gradient},
               {{x, Role::compute, false}, {rows, Role::compute, false}})[0];
}

Tensor embedding(const Tensor& table, std::span<const int32_t> ids) {
  return rows_of("embedding", table, ids, Role::residual);
}

}  // namespace guardbit
