#include <bit>

#include "engine/context.h"
#include "engine/parallel.h"
#include "ops/attention/head.h"
#include "ops/ops.h"
#include "ops/transformer.h"

namespace guardbit {

using namespace detail;

Rows::Rows(const std::vector<int32_t>& lengths, Device& device, int32_t past) {
  if (lengths.empty() || past < 0 || (past > 0 && lengths.size() > 1)) {
    refuse("Rows: it takes at least one row, and exactly one with a cache, not {}.",
           lengths.size());
  }
  State state{.offsets = {0}, .past = past};
  for (const int32_t length : lengths) {
    if (length < 1) refuse("Rows: a row has {} tokens, and needs at least one.", length);
    state.offsets.push_back(state.offsets.back() + length);
    for (int32_t i = 0; i < length; ++i) state.positions.push_back(past + i);
    state.longest = std::max(state.longest, past + length);
  }
  state.device_offsets = Tensor::indices(state.offsets, device);
  state.device_positions = Tensor::indices(state.positions, device);
  state_ = std::make_shared<const State>(std::move(state));
}

struct Rotary::State {
  std::vector<double> frequencies;
  Tensors tables;  // One for each format and device that has been asked for.
};

Rotary::Rotary(std::vector<double> frequencies)
    : state_(std::make_shared<State>(State{std::move(frequencies)})) {
  if (state_->frequencies.empty()) refuse("Rotary: it needs at least one frequency.");
}

int64_t Rotary::head_size() const { return 2 * std::ssize(state_->frequencies); }

Tensor Rotary::table(int64_t positions, const Format& wide, Device& device) const {
  const auto same_kind = [&](const Tensor& t) {
    return t.format() == wide && &t.device() == &device;
  };
  for (const Tensor& table : state_->tables) {
    if (same_kind(table) && table.size(0) >= positions) return table;
  }
  // Doubling, so that decoding does not rebuild it for each token.
  const Tensor table =
      Tensor::empty({int64_t(std::bit_ceil(uint64_t(positions))), head_size()}, fp64);
  auto* values = static_cast<double*>(table.data());
  const int64_t half = head_size() / 2;
  parallel_for(table.size(0), 64, [&](int64_t begin, int64_t end) {
    for (int64_t p = begin; p < end; ++p) {
      for (int64_t i = 0; i < half; ++i) {
        const math::Rotation r = math::rotation(double(p) * state_->frequencies[i] / math::two_pi);
        values[2 * p * half + i] = r.cos;
        values[(2 * p + 1) * half + i] = r.sin;
      }
    }
  });
  std::erase_if(state_->tables, same_kind);
  return state_->tables.emplace_back(table.to(wide).to(device));
}

namespace {

void check_heads(std::string_view op, const Tensor& x, int64_t tokens, int64_t head_size,
                 const Rows& rows) {
  if (x.rank() != 2 || x.size(0) != tokens || head_size < 1 || x.size(1) == 0 ||
      x.size(1) % head_size != 0) {
    refuse("{}: the shape {} is not {} tokens of heads of size {}.", op, to_string(x.shape()),
           tokens, head_size);
  }
  if (&rows.device_offsets().device() != &x.device()) {
    refuse("{}: the input is on {}, and its Rows must be too.", op, x.device().name());
  }
}

Tensor rotate(const Tensor& x, const Rotary& rotary, const Rows& rows, const Format& format,
              bool inverse) {
  const Tensor in = x.contiguous();
  const Tensor table = rotary.table(rows.longest(), wide_for(x.format()), x.device());
  Tensor out = empty_like(x, format);
  kernels(x).rope({in.array(), out.array(), table.array(), index_data(rows.device_positions()),
                   x.size(0), x.size(1) / rotary.head_size(), rotary.head_size(), inverse});
  return out;
}

// Holds the tensors that a kernel's description points into.
struct AttentionOperands {
  Tensor q, k, v;

  // The casts act only on a parameter, which `apply` leaves as it is.
  explicit AttentionOperands(const Call& c)
      : q(as_rows(c.inputs[0].to(c.formats.compute))),
        k(as_rows(c.inputs[1].to(c.formats.compute))),
        v(as_rows(c.inputs[2].to(c.formats.compute))) {}

  Attention describe(const Call& c, const Tensors& outputs, const Rows& rows,
                     int64_t head_size) const {
    return {.q = matrix(q),
            .k = matrix(k),
            .v = matrix(v),
            .heads = q.size(1) / head_size,
            .kv_heads = k.size(1) / head_size,
            .head_size = head_size,
            .offsets = rows.offsets(),
            .device_offsets = index_data(rows.device_offsets()),
            .past = rows.past(),
            .scores = c.formats.scores,
            .compute = c.formats.compute,
            .out = outputs[0].array(),
            .log_sums = outputs[1].array(),
            .seed = c.seed,
            .first_head = c.split.part * q.size(1) / head_size};
  }
};

// The same op where no fused kernel serves: a head of a row at a time.
class Heads {
 public:
  Heads(const Call& c, const Rows& rows, int64_t head_size)
      : c_(c), in_(c), rows_(rows), size_(head_size), heads_(in_.q.size(1) / head_size) {}

  void forward(const Tensors& outputs) const {
    for_each(1, [&](const AttentionHead& head, const Place& at) {
      head.forward(queries_of(outputs[0], at), log_sums_of(outputs[1], at));
    });
  }

  Tensors backward() const {
    const auto zeros = [&](const Tensor& x) {
      return Tensor::zeros(x.shape(), c_.formats.wide(), x.device());
    };
    const Tensors to{zeros(in_.q), zeros(in_.k), zeros(in_.v)};
    // Heads that share their keys add to the same gradients, in order.
    for_each(group(), [&](const AttentionHead& head, const Place& at) {
      head.backward(queries_of(c_.dy, at), queries_of(c_.outputs[0], at),
                    log_sums_of(c_.outputs[1], at),
                    {queries_of(to[0], at), keys_of(to[1], at), keys_of(to[2], at)});
    });
    return to;
  }

 private:
  struct Place {
    int64_t head, begin, end;
  };

  // A task is `together` heads of one row.
  void for_each(int64_t together,
                const std::function<void(const AttentionHead&, const Place&)>& work) const {
    const int64_t per_row = heads_ / together;
    share_heads(c_, (std::ssize(rows_.offsets()) - 1) * per_row, [&](int64_t task) {
      const int64_t row = task / per_row, first = task % per_row * together;
      for (int64_t head = first; head < first + together; ++head) {
        const Place at{head, rows_.offsets()[row], rows_.offsets()[row + 1]};
        const Seed seed = c_.seed.with(c_.split.part * heads_ + head).with(at.begin);
        work({c_.formats,
              seed,
              queries_of(in_.q, at),
              keys_of(in_.k, at),
              keys_of(in_.v, at),
              {},
              true},
             at);
      }
    });
  }

  int64_t group() const { return in_.q.size(1) / in_.k.size(1); }

  Tensor queries_of(const Tensor& x, const Place& at) const {
    return x.sliced(0, at.begin, at.end).sliced(1, at.head * size_, (at.head + 1) * size_);
  }
  Tensor keys_of(const Tensor& x, const Place& at) const {
    return queries_of(x, {at.head / group(), at.begin, rows_.past() + at.end});
  }
  static Tensor log_sums_of(const Tensor& x, const Place& at) {
    return x.sliced(0, at.head, at.head + 1)
        .sliced(1, at.begin, at.end)
        .reshaped({at.end - at.begin, 1});
  }

  const Call& c_;
  AttentionOperands in_;
  const Rows& rows_;
  int64_t size_, heads_;
};

// Of each query with the keys that it sees. Queries are taken a few at a time, so that a long
// row's scores never exist all at once.
double largest_score(const Call& c, const Rows& rows, int64_t head_size) {
  constexpr int64_t at_once = 256;
  const Bare bare;
  const Tensor q = c.inputs[0].to(fp64), k = c.inputs[1].to(fp64);
  const int64_t group = q.size(1) / k.size(1);
  const auto part = [&](const Tensor& x, int64_t head, int64_t begin, int64_t end) {
    return x.sliced(0, begin, end).sliced(1, head * head_size, (head + 1) * head_size);
  };
  double most = 0;
  for (size_t row = 1; row < rows.offsets().size(); ++row) {
    const int64_t start = rows.offsets()[row - 1], end = rows.offsets()[row];
    for (int64_t head = 0; head < q.size(1) / head_size; ++head) {
      for (int64_t first = start; first < end; first += at_once) {
        const int64_t last = std::min(end, first + at_once);
        const Tensor keys = part(k, head / group, start, rows.past() + last);
        const Tensor scores = matmul(part(q, head, first, last), keys.transposed()).to(cpu());
        const auto* seen = static_cast<const double*>(scores.data());
        for (int64_t i = first; i < last; ++i, seen += keys.size(0)) {
          for (int64_t j = 0; j <= rows.positions()[i]; ++j)
            most = std::max(most, std::abs(seen[j]));
        }
      }
    }
  }
  return most;
}

}  // namespace

Tensor rope(const Tensor& x, const Rotary& rotary, const Rows& rows) {
  check_heads("rope", x, rows.tokens(), rotary.head_size(), rows);
  const auto forward = [=](const Call& c) {
    return Tensors{rotate(c.inputs[0], rotary, rows, c.output, false)};
  };
  const auto gradient = [=](const Call& c) {
    return Tensors{rotate(c.dy, rotary, rows, *c.wanted[0], true)};
  };
  return apply({.name = "rope", .forward = forward, .gradient = gradient},
               {{x, Role::compute, false}})[0];
}

Tensor causal_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Rows& rows,
                        int64_t head_size) {
  check_heads("causal_attention", q, rows.tokens(), head_size, rows);
  check_heads("causal_attention", k, rows.past() + rows.tokens(), head_size, rows);
  if (k.shape() != v.shape() || q.size(1) % k.size(1) != 0) {
    refuse("causal_attention: k {} and v {} must match, with a head count that divides q's {}.",
           to_string(k.shape()), to_string(v.shape()), to_string(q.shape()));
  }

  const auto forward = [=](const Call& c) {
    const AttentionOperands in(c);
    const bool is_fused = is_fused_attention(c.formats);
    const auto make = is_fused ? &Tensor::empty : &Tensor::zeros;
    const Tensors out{empty_like(in.q, c.output), make({in.q.size(1) / head_size, rows.tokens()},
                                                       wide_for(c.output), in.q.device())};
    is_fused ? kernels(in.q).attention(in.describe(c, out, rows, head_size))
             : Heads(c, rows, head_size).forward(out);
    return out;
  };
  const auto gradient = [=](const Call& c) {
    if (rows.past() > 0) refuse("causal_attention: there is no gradient through a cache.");
    if (!is_fused_attention(c.formats)) return Heads(c, rows, head_size).backward();
    const AttentionOperands in(c);
    const Tensor dy = c.dy.contiguous();
    const Format format = is_stochastic(c.output) ? wide_for(c.output) : c.output;
    const Tensors out{empty_like(in.q, format), empty_like(in.k, format), empty_like(in.v, format)};
    kernels(dy).attention_gradient(in.describe(c, c.outputs, rows, head_size),
                                   {dy.array(), out[0].array(), out[1].array(), out[2].array()});
    return out;
  };
  const auto peak = [=](const Call& c) { return largest_score(c, rows, head_size); };
  return apply({.name = "attention",
                .forward = forward,
                .gradient = gradient,
                .keeps_result = true,
                .kind = OpKind::attention,
                .inner = InnerValues{"scores", &Formats::scores, peak}},
               {{q}, {k}, {v}})[0];
}

}  // namespace guardbit
