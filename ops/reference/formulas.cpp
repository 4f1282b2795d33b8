#include "ops/reference/formulas.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace guardbit::reference {
namespace {

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  }
  return strides;
}

Indices strided(const Shape& shape, const Shape& strides, int64_t offset) {
  Indices indices{offset};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    Indices longer;
    longer.reserve(indices.size() * shape[axis]);
    for (const int64_t start : indices) {
      for (int64_t i = 0; i < shape[axis]; ++i) longer.push_back(start + i * strides[axis]);
    }
    indices = std::move(longer);
  }
  return indices;
}

struct Block {
  int64_t row, rows, column, columns;

  Indices in(const Bounded& x) const {
    return strided({rows, columns}, {x.columns, 1}, row * x.columns + column);
  }
  Bounded of(const Bounded& x) const { return gather(x, in(x), columns); }
};

Bounded row_means(const Bounded& x) { return row_sums(x) / double(x.columns); }

Bounded log_softmax(const Bounded& x) {
  const Bounded top = row_maxima(x);
  return x - (top + log(row_sums(exp(x - top))));
}

Bounded dropped(const Bounded& x, double probability, Seed seed) {
  if (probability == 0) return x;
  Bounded kept = x.zeros(x.rows, x.columns);
  for (int64_t i = 0; i < x.count(); ++i) {
    kept.value[i] = double(seed.bits(i) >> 32) >= std::floor(probability * 0x1p32) ? 1 : 0;
  }
  return kept * x * (1 / (1 - probability));
}

// A product's operand. Hardware takes fp32 words as tf32 in a way of its own, perhaps by cutting.
Bounded operand(const Bounded& x, const Format& format) {
  if (format != tf32) return rounded(x, format);
  return perhaps_rounded(perhaps_rounded(x, tf32), tf32);
}

// The three products of y = x W'.
struct Products {
  MatmulFormats formats;

  Bounded forward(const Bounded& x, const Bounded& w, const Bounded& addend = {}) const {
    return product(operand(x, formats.forward_input),
                   transposed(operand(w, formats.forward_weight)), addend);
  }
  Bounded dgrad(const Bounded& dy, const Bounded& w, const Bounded& addend = {}) const {
    return product(operand(dy, formats.dgrad_grad), operand(w, formats.dgrad_weight), addend);
  }
  Bounded wgrad(const Bounded& dy, const Bounded& x) const {
    return product(transposed(operand(dy, formats.wgrad_grad)), operand(x, formats.wgrad_input));
  }
};

class Linear {
 public:
  Linear(const Given& given, const Lora& lora)
      : given_(given), lora_(lora), products_{given.formats.matmul} {
    if (!a_) return;
    dropped_x_ = rounded(dropped(x_, lora.dropout, given.seed), given.formats.compute);
    hidden_ = rounded(products_.forward(dropped_x_, a_), given.formats.compute);
  }

  Bounded result() const {
    if (!a_) return products_.forward(x_, weight_, bias_);
    const Bounded update = lora_.scale * products_.forward(hidden_, b_);
    return products_.forward(x_, weight_, bias_ ? update + bias_ : update);
  }

  std::vector<Bounded> gradients(const Bounded& dy) const {
    if (!dy) return {};
    const Bounded dw = products_.wgrad(dy, x_), dbias = column_sums(dy);
    if (!a_) return {products_.dgrad(dy, weight_), dw, dbias};
    const Bounded t = rounded(lora_.scale * products_.dgrad(dy, b_), given_.formats.compute);
    const Bounded through_lora = dropped(products_.dgrad(t, a_), lora_.dropout, given_.seed);
    return {products_.dgrad(dy, weight_, through_lora), dw, dbias, products_.wgrad(t, dropped_x_),
            lora_.scale * products_.wgrad(dy, hidden_)};
  }

 private:
  const Given& given_;
  const Bounded &x_ = given_.inputs[0], &weight_ = given_.inputs[1], &bias_ = given_.inputs[2],
                &a_ = given_.inputs[3], &b_ = given_.inputs[4];
  Lora lora_;
  Products products_;
  Bounded dropped_x_, hidden_;
};

Expected token_losses(const Bounded& logits, std::span<const int32_t> targets, double weight) {
  const Bounded log_p = log_softmax(logits);
  Bounded one_hot = logits.zeros(logits.rows, logits.columns);
  Bounded losses = logits.zeros(logits.rows, 1), counted = losses;
  for (int64_t i = 0; i < logits.rows; ++i) {
    if (targets[i] < 0) continue;
    const int64_t at = i * logits.columns + targets[i];
    one_hot.value[at] = counted.value[i] = 1;
    place(losses, {i}, -gather(log_p, {at}));
  }
  return {{weight * column_sums(losses), losses}, {weight * counted * (exp(log_p) - one_hot)}};
}

// Query i sees the keys up to past + i.
Bounded masked(Bounded scores, int64_t past) {
  for (int64_t i = 0; i < scores.rows; ++i) {
    for (int64_t j = past + i + 1; j < scores.columns; ++j) {
      scores.value[i * scores.columns + j] = std::numeric_limits<float>::lowest();
    }
  }
  return scores;
}

// One head of one row.
Expected attend(const Bounded& q, const Bounded& k, const Bounded& v, const Bounded& dy,
                const Formats& formats, bool is_causal = true) {
  const double scale = 1 / std::sqrt(double(q.columns));
  const Bounded scores = rounded(product(q, transposed(k)), formats.scores) * scale;
  const Bounded p = exp(log_softmax(masked(scores, is_causal ? k.rows - q.rows : k.rows)));
  const Bounded narrow_p = perhaps_rounded(p, formats.compute);
  const Bounded y = product(narrow_p, v);
  if (!dy) return {{y}};
  // The sum of p dp along a row equals that of y dy, which a back end may take from the stored y.
  const Bounded row_term = row_sums(perhaps_rounded(y, formats.compute) * dy);
  const Bounded ds =
      perhaps_rounded(p * (product(dy, transposed(v)) - row_term) * scale, formats.compute);
  return {{y}, {product(ds, k), product(transposed(ds), q), product(transposed(narrow_p), dy)}};
}

}  // namespace

Indices broadcast_indices(const Shape& shape, const Shape& to) {
  Shape padded(to.size() - shape.size(), 1);
  padded.insert(padded.end(), shape.begin(), shape.end());
  Shape strides = row_major_strides(padded);
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (padded[axis] == 1) strides[axis] = 0;
  }
  return strided(to, strides, 0);
}

Indices transpose_indices(Shape shape, int first, int second) {
  Shape strides = row_major_strides(shape);
  std::swap(shape[first], shape[second]);
  std::swap(strides[first], strides[second]);
  return strided(shape, strides, 0);
}

Indices slice_indices(Shape shape, int axis, int64_t begin, int64_t end) {
  const Shape strides = row_major_strides(shape);
  shape[axis] = end - begin;
  return strided(shape, strides, begin * strides[axis]);
}

Indices row_indices(std::span<const int32_t> rows, int64_t width) {
  Indices indices;
  for (const int32_t row : rows) {
    for (int64_t j = 0; j < width; ++j) indices.push_back(row * width + j);
  }
  return indices;
}

Expected moved(const Given& given, const Indices& from) {
  const Bounded& x = given.inputs[0];
  if (!given.dy) return {{gather(x, from)}};
  return {{gather(x, from)}, {scatter_sums(given.dy, from, x.count())}};
}

Expected joined(const Given& given, const std::vector<Indices>& places) {
  Expected expected{{given.dy.zeros(given.dy.count(), 1)}};
  for (size_t i = 0; i < places.size(); ++i) {
    place(expected.results[0], places[i], given.inputs[i]);
    expected.gradients.push_back(gather(given.dy, places[i]));
  }
  return expected;
}

Expected summed(const Given& given, const Indices& groups, int64_t count, bool mean) {
  const Bounded total = scatter_sums(given.inputs[0], groups, count);
  const Bounded dx = gather(given.dy, groups);
  const double terms = double(groups.size()) / double(count);
  return mean ? Expected{{total / terms}, {dx / terms}} : Expected{{total}, {dx}};
}

Expected maximum(const Given& given, const Indices& groups, int64_t count) {
  const Bounded x = reshaped(given.inputs[0], 1);
  Bounded top = x.zeros(count, 1);
  top.value.assign(count, -std::numeric_limits<double>::infinity());
  for (int64_t i = 0; i < x.count(); ++i) {
    top.value[groups[i]] = std::max(top.value[groups[i]], x.value[i]);
  }
  const Bounded wins = is_equal(x, gather(top, groups));
  const Bounded share = reshaped(given.dy, 1) / scatter_sums(wins, groups, count);
  return {{top}, {wins * gather(share, groups)}};
}

Expected dropout(const Given& given, double probability) {
  return {{dropped(given.inputs[0], probability, given.seed)},
          {dropped(given.dy, probability, given.seed)}};
}

Expected softmax(const Given& given, bool logarithm) {
  const Bounded log_p = log_softmax(given.inputs[0]), p = exp(log_p), &dy = given.dy;
  if (logarithm) return {{log_p}, {dy - p * row_sums(dy)}};
  return {{p}, {p * (dy - row_sums(p * dy))}};
}

Expected matmul(const Given& given, int64_t batches) {
  const Bounded &a = given.inputs[0], &b = given.inputs[1];
  const int64_t m = a.rows / batches, k = a.columns, n = b.columns;
  const Products products{given.formats.matmul};
  Bounded y = a.zeros(a.rows, n), da = a, db = b;
  for (int64_t i = 0; i < batches; ++i) {
    const Block in_a{i * m, m, 0, k}, in_b{i * k, k, 0, n}, in_y{i * m, m, 0, n};
    const Bounded x = in_a.of(a), w = transposed(in_b.of(b)), dy = in_y.of(given.dy);
    place(y, in_y.in(y), products.forward(x, w));
    place(da, in_a.in(a), products.dgrad(dy, w));
    place(db, in_b.in(b), transposed(products.wgrad(dy, x)));
  }
  return {{y}, {da, db}};
}

Expected linear(const Given& given, const Lora& lora) {
  const Linear layer(given, lora);
  return {{layer.result()}, layer.gradients(given.dy)};
}

Expected cross_entropy(const Given& given, std::span<const int32_t> targets, double weight) {
  return token_losses(given.inputs[0], targets, weight);
}

Expected head_loss(const Given& given, const Lora& lora, std::span<const int32_t> targets,
                   double weight) {
  const Linear head(given, lora);
  const Expected loss = token_losses(rounded(head.result(), given.formats.logits), targets, weight);
  return {loss.results, head.gradients(rounded(loss.gradients[0], given.formats.compute))};
}

Expected norm(const Given& given, double eps) {
  const bool centred = given.inputs.size() == 3;
  const auto centre = [&](const Bounded& x) { return centred ? x - row_means(x) : x; };
  const Bounded& gain = given.inputs[1];
  const Bounded x = centre(reshaped(given.inputs[0], gain.count()));
  const Bounded dy = reshaped(given.dy, gain.count());
  const Bounded inverse_deviation = 1 / sqrt(row_means(x * x) + eps);
  const Bounded unit = x * inverse_deviation, dunit = dy * gain;
  const Bounded dx = inverse_deviation * (centre(dunit) - unit * row_means(dunit * unit));
  return {{centred ? unit * gain + given.inputs[2] : unit * gain},
          {dx, column_sums(dy * unit), column_sums(dy)}};
}

Expected rope(const Given& given, std::span<const double> frequencies,
              std::span<const int32_t> lengths, int32_t past) {
  const Bounded& x = given.inputs[0];
  const auto half = int64_t(frequencies.size());
  Bounded cos = x.zeros(x.rows, x.columns), sin = cos;
  Indices partner;
  for (const int32_t length : lengths) {
    for (int32_t position = past; position < past + length; ++position) {
      for (int64_t j = 0; j < x.columns; ++j) {
        const auto at = int64_t(partner.size());
        const bool first = j % (2 * half) < half;
        const double angle = position * frequencies[j % half];
        partner.push_back(first ? at + half : at - half);
        cos.value[at] = std::cos(angle);
        sin.value[at] = first ? -std::sin(angle) : std::sin(angle);
        // The table is wide. Its angle is fp64: a product, and a change of unit to whole turns.
        cos.error[at] = sin.error[at] = 2 * x.roundoff.relative + 4 * unit_roundoff(fp64) * angle;
      }
    }
  }
  return {{x * cos + gather(x, partner, x.columns) * sin},
          {given.dy * cos - gather(given.dy, partner, x.columns) * sin}};
}

Expected attention(const Given& given, bool is_causal) {
  return attend(given.inputs[0], given.inputs[1], given.inputs[2], given.dy, given.formats,
                is_causal);
}

Expected causal_attention(const Given& given, std::span<const int32_t> lengths, int32_t past,
                          int64_t head_size) {
  const Bounded &q = given.inputs[0], &k = given.inputs[1], &v = given.inputs[2];
  const int64_t group = q.columns / k.columns;
  Bounded y = q, dq = q, dk = k.zeros(k.rows, k.columns), dv = dk;
  int64_t start = 0;
  for (const int32_t length : lengths) {
    for (int64_t head = 0; head < q.columns / head_size; ++head) {
      const Block queries{start, length, head * head_size, head_size};
      const Block keys{start, past + length, head / group * head_size, head_size};
      const Bounded dy = given.dy ? queries.of(given.dy) : Bounded();
      const Expected one = attend(queries.of(q), keys.of(k), keys.of(v), dy, given.formats);
      place(y, queries.in(y), one.results[0]);
      if (!dy) continue;
      place(dq, queries.in(dq), one.gradients[0]);
      place(dk, keys.in(dk), keys.of(dk) + one.gradients[1]);
      place(dv, keys.in(dv), keys.of(dv) + one.gradients[2]);
    }
    start += length;
  }
  return {{y}, {dq, dk, dv}};
}

}  // namespace guardbit::reference
