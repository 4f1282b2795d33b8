// Attention under any mask, a head at a time. It rounds where the causal op does.

#include "engine/context.h"
#include "ops/attention/head.h"
#include "ops/ops.h"
#include "ops/transformer.h"

namespace guardbit {
namespace {

using detail::AttentionHead;

// The i-th matrix of a stack of any depth, as a view.
Tensor matrix_at(Tensor x, int64_t i) {
  for (int axis = x.rank() - 3; axis >= 0; --axis) {
    const int64_t size = x.size(axis);
    x = x.sliced(axis, i % size, i % size + 1);
    i /= size;
  }
  return x.reshaped({x.size(-2), x.size(-1)});
}

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

Shape shape_of_scores(const Call& c) {
  return with_last(c.inputs[0].shape(), c.inputs[1].size(-2));
}

void for_heads(const Call& c, const std::function<void(const AttentionHead&, int64_t)>& work) {
  // The casts act only on a parameter, which `apply` leaves as it is.
  const auto input = [&](size_t which, int64_t i) {
    return matrix_at(c.inputs[which], i).to(c.formats.compute);
  };
  const Tensor &k = c.inputs[1], &mask = c.inputs[3];
  detail::share_heads(c, k.count() / (k.size(-2) * k.size(-1)), [&](int64_t i) {
    work({c.formats, c.seed.with(i), input(0, i), input(1, i), input(2, i),
          mask ? matrix_at(mask.broadcast(shape_of_scores(c)), i) : Tensor(), false},
         i);
  });
}

Tensors attention_forward(const Call& c) {
  const Tensor& q = c.inputs[0];
  const Tensor out =
      Tensor::empty(with_last(q.shape(), c.inputs[2].size(-1)), c.output, q.device());
  const Tensor log_sums = Tensor::zeros(with_last(q.shape(), 1), c.formats.wide(), q.device());
  if (out.count() == 0) return {out, log_sums};
  for_heads(c, [&](const AttentionHead& head, int64_t i) {
    head.forward(matrix_at(out, i), matrix_at(log_sums, i));
  });
  return {out, log_sums};
}

Tensors attention_gradient(const Call& c) {
  const auto zeros = [&](const Shape& shape) {
    return Tensor::zeros(shape, c.formats.wide(), c.dy.device());
  };
  const Tensor dq = zeros(c.inputs[0].shape()), dk = zeros(c.inputs[1].shape()),
               dv = zeros(c.inputs[2].shape());
  const Tensor dmask = c.wanted[3] ? zeros(shape_of_scores(c)) : Tensor();
  if (c.dy.count() > 0) {
    for_heads(c, [&](const AttentionHead& head, int64_t i) {
      head.backward(matrix_at(c.dy, i), matrix_at(c.outputs[0], i), matrix_at(c.outputs[1], i),
                    {matrix_at(dq, i), matrix_at(dk, i), matrix_at(dv, i),
                     dmask ? matrix_at(dmask, i) : dmask});
    });
  }
  return {dq, dk, dv, dmask ? detail::sum_to(dmask, c.inputs[3].shape(), *c.wanted[3]) : dmask};
}

double largest_masked_score(const Call& c) {
  const detail::Bare bare;
  const Tensor q = c.inputs[0].to(c.formats.wide()), k = c.inputs[1].to(q.format());
  return q.count() > 0 ? max(abs(matmul(q, k.transposed()))).item<double>() : 0;
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask) {
  const auto without = [](const Tensor& x, int axis) {
    Shape shape = x.shape();
    shape.erase(shape.begin() + x.resolve_axis(axis));
    return shape;
  };
  if (without(q, -2) != without(k, -2) || without(k, -1) != without(v, -1) || k.count() == 0) {
    refuse(
        "attention: q {}, k {} and v {} are not [..., queries, n], [..., keys, n] and [..., keys, "
        "m].",
        to_string(q.shape()), to_string(k.shape()), to_string(v.shape()));
  }
  detail::require_floating("attention", {mask});
  const Shape of_scores = with_last(q.shape(), k.size(-2));
  if (mask) mask.broadcast(of_scores);  // It refuses a mask that does not fit.

  const Tensors out =
      apply({.name = "attention",
             .forward = attention_forward,
             .gradient = attention_gradient,
             .keeps_result = true,
             .kind = OpKind::attention,
             .inner = InnerValues{"scores", &Formats::scores, largest_masked_score}},
            {{q}, {k}, {v}, {mask, Role::stored}});
  return out[0];
}

}  // namespace guardbit
