#include "ops/attention/head.h"

#include <algorithm>

#include "engine/parallel.h"
#include "ops/ops.h"

namespace guardbit::detail {
namespace {

// Queries are taken this many at a time, and under `softmax=flash` so are keys. A scale never spans
// two tiles, so this is part of the arithmetic.
constexpr int64_t tile_size = 128;

// [count, count]: 1 where a query of a tile sees one of the tile's own keys.
Tensor triangle(int64_t count, Device& device) {
  static const Tensor whole = [] {
    std::vector<double> seen(tile_size * tile_size);
    for (int64_t i = 0; i < tile_size; ++i) std::fill_n(&seen[i * tile_size], i + 1, 1);
    return Tensor::from(seen, {tile_size, tile_size}, fp32);
  }();
  return whole.sliced(0, 0, count).sliced(1, 0, count).to(device);
}

// A maximum that several scores share makes their exponentials all exactly 1, and the rounding of
// their sum is then biased. Qiu and Yao (arXiv 2510.04212) move such a maximum.
Tensor shifted(const Tensor& top, const Tensor& scores) {
  const Tensor is_shared = clamp(sum(less_equal(top - 0.001, scores), -1) - 1, 0, 1);
  return where(is_shared, relu(top) * 2, top);
}

}  // namespace

bool is_fused_attention(const Formats& f) {
  return f.attention == AttentionFormats::following(f.compute) && !is_table(f.compute) &&
         !is_table(f.scores);
}

// A tile's ops are too small to share well among threads, so each thread takes whole heads. A GPU
// has one queue, and a user's function expects the thread that called.
void share_heads(const Call& call, int64_t count, const std::function<void(int64_t)>& work) {
  const bool is_shared = &call.inputs[0].device() == &cpu() && count >= thread_count() &&
                         std::ranges::none_of(call.formats.of("attention"), &Format::function);
  if (is_shared) return parallel_for(count, 1, [&](int64_t i, int64_t) { work(i); });
  for (int64_t i = 0; i < count; ++i) work(i);
}

AttentionHead::AttentionHead(const Formats& formats, Seed seed, const Tensor& q, const Tensor& k,
                             const Tensor& v, Tensor mask, bool is_causal)
    : formats_(formats),
      f_(formats.attention),
      seed_(seed),
      q_(q.contiguous()),
      k_(k.contiguous()),
      v_(v.contiguous()),
      mask_(std::move(mask)),
      is_causal_(is_causal),
      scale_(1 / std::sqrt(double(q.size(1)))) {
  if (!f_.key.transform.smooth) return;
  // Each query's scores all move by the same amount, which softmax does not see.
  k_ = k_.to(formats.wide());
  k_ = k_ - mean(k_, 0);
}

std::vector<AttentionHead::Tile> AttentionHead::tiles() const {
  std::vector<Tile> all;
  const int64_t queries = q_.size(0), keys = k_.size(0);
  for (int64_t begin = 0; begin < queries; begin += tile_size) {
    const int64_t end = std::min(queries, begin + tile_size);
    all.push_back({begin, end, is_causal_ ? keys - (queries - end) : keys});
  }
  return all;
}

Tensor AttentionHead::product(Seed seed, Term term, const Tensor& addend) const {
  auto &a = term.a.format.transform.hadamard, &b = term.b.format.transform.hadamard;
  if (a != b) a = b = 0;
  Tensor out = Tensor::empty(
      {term.a.x.size(term.a.transposed ? 1 : 0), term.b.x.size(term.b.transposed ? 0 : 1)},
      formats_.wide(), q_.device());
  multiply({.main = term,
            .addend = addend ? matrix(addend) : Matrix{},
            .accumulate = f_.accumulate,
            .seed = seed},
           out);
  return out;
}

// Both passes call this, and get the same numbers.
Tensor AttentionHead::scaled_scores(const Tile& tile) const {
  const Seed seed = seed_.with(tile.begin);
  const Tensor exact =
      product(seed.with("q.k"), {{tile.rows_of(q_), f_.query}, {tile.keys_of(k_), f_.key, true}});
  Tensor scores = rounded(exact, formats_.scores, seed.with("scores")).to(exact.format()) * scale_;
  if (mask_) scores = scores + tile.rows_of(mask_).to(exact.format());
  if (is_causal_) {
    // The mask selects, so that a later key's score may be anything, even a NaN.
    const int64_t count = tile.end - tile.begin;
    const Tensor last = scores.sliced(1, tile.keys - count, tile.keys);
    last.assign(where(triangle(count, q_.device()), last,
                      Tensor::scalar(-math::infinity<double>, last.format(), q_.device())));
  }
  return scores;
}

void AttentionHead::forward(const Tensor& out, const Tensor& log_sums) const {
  for (const Tile& tile : tiles()) {
    if (f_.softmax != SoftmaxOrder::whole) {
      flash_forward(tile, tile.rows_of(out), tile.rows_of(log_sums));
      continue;
    }
    const Tensor p = softmax(scaled_scores(tile));
    tile.rows_of(out).assign(product(seed_.with(tile.begin).with("p.v"),
                                     {{p, f_.probabilities}, {tile.keys_of(v_), f_.value}}));
  }
}

// FlashAttention-2 takes the keys from the last tile to the first. It rounds the exponentials for
// their product with the values, but adds them up unrounded, and divides only at the end.
void AttentionHead::flash_forward(const Tile& tile, const Tensor& out,
                                  const Tensor& log_sums) const {
  const Tensor all = scaled_scores(tile);
  Tensor top, denominator, numerator;
  for (int64_t first = (tile.keys - 1) / tile_size * tile_size; first >= 0; first -= tile_size) {
    const int64_t last = std::min(tile.keys, first + tile_size);
    const Tensor scores = all.sliced(1, first, last).contiguous();
    // A query may see none of these keys, and minus infinity less itself would be NaN.
    Tensor highest = clamp(max(scores, -1), -largest_finite(fp32), math::infinity<double>);
    if (f_.softmax == SoftmaxOrder::flash_shifted) highest = shifted(highest, scores);
    if (top) {
      highest = where(less(highest, top), top, highest);
      const Tensor shrink = exp(top - highest);
      denominator = denominator * shrink;
      numerator = numerator * shrink;
    }
    top = highest;
    const Tensor e = exp(scores - top);
    denominator = denominator ? denominator + sum(e, -1) : sum(e, -1);
    numerator = product(seed_.with(tile.begin).with("p.v").with(first),
                        {{e, f_.probabilities}, {v_.sliced(0, first, last), f_.value}}, numerator);
  }
  out.assign(numerator / denominator);
  log_sums.assign(top + log(denominator));
}

void AttentionHead::backward(const Tensor& dy, const Tensor& out, const Tensor& log_sums,
                             const Gradients& to) const {
  const bool is_flash = f_.softmax != SoftmaxOrder::whole;
  const Format wide = formats_.wide();
  for (const Tile& tile : tiles()) {
    const Seed seed = seed_.with(tile.begin);
    const Tensor dout = tile.rows_of(dy).contiguous(), scores = scaled_scores(tile);
    const Tensor p = is_flash ? exp(scores - tile.rows_of(log_sums)) : softmax(scores);
    const Tensor dp =
        product(seed.with("dp"), {{dout, f_.grad}, {tile.keys_of(v_), f_.value, true}});
    // The two are equal in exact arithmetic. Flash attention's reads the rounded result, whose
    // error so reaches the gradient of every score in the row.
    const Tensor mean = sum(is_flash ? dout.to(wide) * tile.rows_of(out).to(wide) : p * dp, -1);
    const Tensor dscaled = p * (dp - mean);
    if (to.mask) tile.rows_of(to.mask).assign(dscaled);

    // Flash attention applies the softmax's scale after the products, and the others before.
    const Tensor ds = is_flash ? dscaled : dscaled * scale_;
    const double factor = is_flash ? scale_ : 1;
    const Tensor dk = tile.keys_of(to.k), dv = tile.keys_of(to.v);
    tile.rows_of(to.q).assign(
        product(seed.with("dq"), {{ds, f_.grad}, {tile.keys_of(k_), f_.key}, factor}));
    dk.assign(
        product(seed.with("dk"), {{ds, f_.grad, true}, {tile.rows_of(q_), f_.query}, factor}, dk));
    dv.assign(product(seed.with("dv"), {{p, f_.probabilities, true}, {dout, f_.grad}}, dv));
  }
}

}  // namespace guardbit::detail
