#include "ops/cpu/targets.h"

#include "ops/cpu/kernels-inl.h"

#if HWY_ONCE

#include <cstdlib>

#include "engine/error.h"
#include "engine/profile.h"
#include "engine/text.h"
#include "ops/cpu/isa.h"
#include "ops/kernels/digest_math.h"
#include "ops/kernels/sums.h"

namespace guardbit {
namespace detail {
namespace {

struct Isa {
  std::string_view name;
  int64_t target;
};

// Highway numbers better targets lower.
constexpr std::array isas{Isa{"avx512", HWY_AVX3}, Isa{"avx2", HWY_AVX2}, Isa{"neon", HWY_NEON},
                          Isa{"scalar", HWY_SCALAR}};

std::vector<std::string> isa_names(int64_t targets) {
  std::vector<std::string> names;
  for (const Isa& isa : isas) {
    if ((isa.target & targets) != 0) names.emplace_back(isa.name);
  }
  return names;
}

// Asked once, before any cap hides some of them.
int64_t usable_targets() {
  static const int64_t targets = (hwy::SupportedTargets() & HWY_TARGETS) | HWY_SCALAR;
  return targets;
}

void cap_isa(std::string_view name) {
  usable_targets();
  for (const Isa& isa : isas) {
    if (isa.name == lower_case(name)) return hwy::DisableTargets(isa.target - 1);
  }
  refuse("GUARDBIT_ISA: \"{}\" is no instruction set. {}", name, choices(name, isa_names(~0)));
}

std::string_view kind_of(const Gemm& g) {
  return std::min(g.out.rows, g.out.columns) <= 16 ? "thin products" : "products";
}

double flops_of(const Gemm& g) {
  const int64_t k = g.main.a.columns + (g.extra.a ? g.extra.a.columns : 0);
  return 2 * double(g.out.rows * g.out.columns) * double(k);
}

HWY_EXPORT(convert);
HWY_EXPORT(add);
HWY_EXPORT(block_maxima);
HWY_EXPORT(block_scales);
HWY_EXPORT(round_blocks);
HWY_EXPORT(hadamard);
HWY_EXPORT(pack_rows);
HWY_EXPORT(unpack);
HWY_EXPORT(gemm);
HWY_EXPORT(modelled_gemm);
HWY_EXPORT(packed_gemm);
HWY_EXPORT(map);
HWY_EXPORT(reduce);
HWY_EXPORT(dropout);
HWY_EXPORT(gather_rows);
HWY_EXPORT(scatter_rows);
HWY_EXPORT(norm);
HWY_EXPORT(norm_gradient);
HWY_EXPORT(rope);
HWY_EXPORT(attention);
HWY_EXPORT(attention_gradient);
HWY_EXPORT(softmax);
HWY_EXPORT(cross_entropy);
HWY_EXPORT(digest);
HWY_EXPORT(adamw);

class Cpu final : public Kernels {
 public:
  Cpu() {
    const char* cap = std::getenv("GUARDBIT_ISA");
    if (cap != nullptr && *cap != '\0') cap_isa(cap);
  }

  std::string_view name() const override { return "cpu"; }
  std::string description() const override {
    return fmt::format("CPU, {}, {} thread{}",
                       isa_names((hwy::SupportedTargets() & HWY_TARGETS) | HWY_SCALAR).front(),
                       thread_count(), thread_count() == 1 ? "" : "s");
  }

  void* allocate(int64_t bytes) override { return pool_allocate(bytes); }
  void release(void* data, int64_t bytes) noexcept override { pool_release(data, bytes); }
  int64_t memory_limit() const override { return host_memory_limit(); }
  int64_t peak_memory() const override { return peak_resident_bytes(); }
  void upload(void* to, const void* from, int64_t bytes) override { memcpy(to, from, bytes); }
  void download(void* to, const void* from, int64_t bytes) override { memcpy(to, from, bytes); }
  void synchronize() override {}
  void zero(void* data, int64_t bytes) override {
    parallel_for(bytes, 1 << 20, [&](int64_t begin, int64_t end) {
      memset(static_cast<char*>(data) + begin, 0, end - begin);
    });
  }

  void convert(const View& from, const View& to) override {
    HWY_DYNAMIC_DISPATCH(convert)(from, to);
  }
  void add(std::span<const Array> terms, Array out, int64_t count) override {
    HWY_DYNAMIC_DISPATCH(add)(terms, out, count);
  }
  void block_maxima(const Blocks& in, Counted counted, Array maxima) override {
    HWY_DYNAMIC_DISPATCH(block_maxima)(in, counted, maxima);
  }
  void block_scales(const ScaleBlocks& s) override { HWY_DYNAMIC_DISPATCH(block_scales)(s); }
  void round_blocks(const RoundBlocks& r) override { HWY_DYNAMIC_DISPATCH(round_blocks)(r); }
  void hadamard(const Blocks& in, Array out) override { HWY_DYNAMIC_DISPATCH(hadamard)(in, out); }
  void pack_rows(const PackRows& p) override { HWY_DYNAMIC_DISPATCH(pack_rows)(p); }
  void unpack(const Unpack& u) override { HWY_DYNAMIC_DISPATCH(unpack)(u); }
  void gemm(const Gemm& g) override {
    const Section section(kind_of(g));
    count_flops(flops_of(g));
    is_plain(g) ? HWY_DYNAMIC_DISPATCH(gemm)(g) : HWY_DYNAMIC_DISPATCH(modelled_gemm)(g);
  }
  bool packed_gemm(const Gemm& g) override {
    const Section section(kind_of(g));
    const bool is_done = HWY_DYNAMIC_DISPATCH(packed_gemm)(g);
    if (is_done) count_flops(flops_of(g));
    return is_done;
  }
  bool multiplies_codes(const Format& a, const Format& b) const override {
    return has_byte_codes(a) && has_byte_codes(b);
  }
  void map(const Map& m) override { HWY_DYNAMIC_DISPATCH(map)(m); }
  void reduce(const Reduce& r) override { HWY_DYNAMIC_DISPATCH(reduce)(r); }
  void dropout(const Dropout& d) override { HWY_DYNAMIC_DISPATCH(dropout)(d); }
  void gather_rows(const GatherRows& g) override { HWY_DYNAMIC_DISPATCH(gather_rows)(g); }
  void scatter_rows(const ScatterRows& s) override { HWY_DYNAMIC_DISPATCH(scatter_rows)(s); }
  void norm(const RowNorm& n, Array y) override { HWY_DYNAMIC_DISPATCH(norm)(n, y); }
  void norm_gradient(const RowNorm& n, const NormGradient& g) override {
    HWY_DYNAMIC_DISPATCH(norm_gradient)(n, g);
  }
  void rope(const Rope& r) override { HWY_DYNAMIC_DISPATCH(rope)(r); }
  void attention(const Attention& a) override { HWY_DYNAMIC_DISPATCH(attention)(a); }
  void attention_gradient(const Attention& a, const AttentionGradient& g) override {
    HWY_DYNAMIC_DISPATCH(attention_gradient)(a, g);
  }
  void softmax(const Softmax& s) override { HWY_DYNAMIC_DISPATCH(softmax)(s); }
  void cross_entropy(const CrossEntropy& c) override { HWY_DYNAMIC_DISPATCH(cross_entropy)(c); }
  void digest(std::span<const Run> runs) override { HWY_DYNAMIC_DISPATCH(digest)(runs); }
  void round_sum(const double* digits, double* value) override {
    *value = element::ExactSum::value(digits);
  }
  void adamw(std::span<const AdamTensor> tensors, const element::AdamSettings& settings,
             const element::StepTotals* totals) override {
    HWY_DYNAMIC_DISPATCH(adamw)(tensors, settings, totals);
  }

  int64_t head_chunk() const override { return exact_head_chunk; }
};

}  // namespace
}  // namespace detail

Device& cpu() {
  static Device& forever = *new detail::Cpu;  // It must outlive every static tensor.
  return forever;
}

std::vector<std::string> cpu_isas() { return detail::isa_names(detail::usable_targets()); }

void set_cpu_isa(std::string_view name) {
  cpu();  // Its constructor reads GUARDBIT_ISA, which must not come after this.
  detail::cap_isa(name);
}

}  // namespace guardbit

#endif
