#include "ops/cuda/backend.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>

#include "engine/error.h"
#include "ops/cuda/blas.h"
#include "ops/cuda/launches.h"
#include "ops/cuda/profile.h"
#include "ops/kernels/sums.h"

namespace guardbit::detail::cuda {
namespace {

std::string describe(const Gemm& g) {
  const auto order = [](const Matrix& m) { return m.column_stride == 1 ? "" : "'"; };
  return fmt::format("gemm {} x {} x {} {}{} {}{} to {}{}{}{}", g.out.rows, g.out.columns,
                     g.main.a.columns, g.main.a.array.format.name, order(g.main.a),
                     g.main.b.array.format.name, order(g.main.b), g.out.array.format.name,
                     g.extra.a ? " + extra" : "", g.addend ? " + addend" : "",
                     is_plain(g) ? ""
                                 : fmt::format(", {} x {} in {}", g.main.a_format.name,
                                               g.main.b_format.name, g.accumulate.name));
}

// "norm 14680064 fp32", for the profile.
auto label(const char* name, int64_t count, const Array& array) {
  return [=] { return fmt::format("{} {} {}", name, count, array.format.name); };
}

class Backend final : public Kernels {
 public:
  explicit Backend(int gpu) : stream_(gpu), blas_(stream_) {
    if (std::getenv("GUARDBIT_CUDA_PROFILE") != nullptr) profile_.emplace(stream_);
  }

  std::optional<Profile>& profile() { return profile_; }

  std::string_view name() const override { return "cuda"; }
  std::string description() const override {
    return fmt::format("{}, sm_{}", stream_.gpu_name(), stream_.capability());
  }

  void* allocate(int64_t bytes) override {
    const auto turn = take_turn();
    return stream_.allocate(bytes);
  }
  void release(void* data, int64_t) noexcept override {
    const auto turn = take_turn();
    stream_.release(data);
  }
  int64_t memory_limit() const override { return stream_.memory_limit(); }
  int64_t peak_memory() const override { return stream_.peak_memory(); }

  void upload(void* to, const void* from, int64_t bytes) override {
    const auto turn = take_turn();
    stream_.upload(to, from, bytes);
  }
  void download(void* to, const void* from, int64_t bytes) override {
    const auto turn = take_turn();
    stream_.download(to, from, bytes);
    if (profile_) profile_->collect();
  }
  void synchronize() override {
    const auto turn = take_turn();
    stream_.synchronize();
  }
  void* queue() const override { return stream_.handle(); }
  void zero(void* data, int64_t bytes) override {
    run([=] { return fmt::format("zero {} bytes", bytes); },
        [&] { check(cudaMemsetAsync(data, 0, bytes, stream_.handle()), "clear memory"); });
  }

  void convert(const View& from, const View& to) override {
    int64_t count = 1;
    for (int axis = 0; axis < from.rank; ++axis) count *= from.shape[axis];
    if (count == 0) return;
    run(label("convert", count, to.array), [&] { cuda::convert(stream_, from, to); });
  }
  void add(std::span<const Array> terms, Array out, int64_t count) override {
    run(label("add", count, out), [&] { cuda::add(stream_, terms, out, count); });
  }
  void block_maxima(const Blocks& in, double ignored, Array maxima) override {
    run(label("block maxima", in.rows * in.columns, in.array),
        [&] { cuda::block_maxima(stream_, in, ignored, maxima); });
  }
  void block_scales(const Format& format, Array maxima, Array overall, float* scales,
                    int64_t count) override {
    run(label("block scales", count, maxima),
        [&] { cuda::block_scales(stream_, format, maxima, overall, scales, count); });
  }
  void round_blocks(const RoundBlocks& r) override {
    run(label("round blocks", r.in.rows * r.in.columns, r.in.array),
        [&] { cuda::round_blocks(stream_, r); });
  }
  void hadamard(const Blocks& in, Array out) override {
    run(label("hadamard", in.rows * in.columns, in.array),
        [&] { cuda::hadamard(stream_, in, out); });
  }
  void unpack(Array packed, int64_t rows, int64_t columns, Array out) override {
    run(label("unpack", rows * columns, packed),
        [&] { cuda::unpack(stream_, packed, rows, columns, out); });
  }
  bool multiplies_codes(const Format& a, const Format& b) const override {
    return cuda::multiplies_codes(stream_, a, b);
  }
  void gemm(const Gemm& g) override {
    run([&] { return describe(g); }, [&] { cuda::gemm(stream_, blas_, g); });
  }
  void map(const Map& m) override {
    run(label(m.dy ? "map gradient" : "map", m.count, m.a), [&] { cuda::map(stream_, m); });
  }
  void reduce(const Reduce& r) override {
    run(label("reduce", r.outer * r.length * r.inner, r.in), [&] { cuda::reduce(stream_, r); });
  }
  void dropout(const Dropout& d) override {
    run(label("dropout", d.rows * d.columns, d.in), [&] { cuda::dropout(stream_, d); });
  }
  void gather_rows(const GatherRows& g) override {
    run(label("gather rows", g.count, g.out), [&] { cuda::gather_rows(stream_, g); });
  }
  void scatter_rows(const ScatterRows& s) override {
    run(label("scatter rows of", s.width, s.out), [&] { cuda::scatter_rows(stream_, s); });
  }
  void norm(const Norm& n, Array y) override {
    run(label("norm", n.rows * n.width, n.x), [&] { cuda::norm(stream_, n, y); });
  }
  void norm_gradient(const Norm& n, const NormGradient& g) override {
    run(label("norm gradient", n.rows * n.width, n.x), [&] { cuda::norm_gradient(stream_, n, g); });
  }
  void rope(const Rope& r) override {
    run(label("rope", r.tokens * r.heads * r.head_size, r.in), [&] { cuda::rope(stream_, r); });
  }
  void attention(const Attention& a) override {
    const bool fused = can_fuse(stream_, a);
    run(label(fused ? "fused attention" : "plain attention", a.q.rows, a.out),
        [&] { fused ? fused_attention(stream_, a) : plain_attention(stream_, a); });
  }
  void attention_gradient(const Attention& a, const AttentionGradient& g) override {
    const bool fused = can_fuse(stream_, a, g);
    run(label(fused ? "fused attention gradient" : "plain attention gradient", a.q.rows, a.out),
        [&] {
          fused ? fused_attention_gradient(stream_, a, g) : plain_attention_gradient(stream_, a, g);
        });
  }
  void softmax(const Softmax& s) override {
    run(label("softmax", s.rows * s.width, s.in), [&] { cuda::softmax(stream_, s); });
  }
  void cross_entropy(const CrossEntropy& c) override {
    run(label("cross entropy", c.logits.rows * c.logits.columns, c.logits.array),
        [&] { cuda::cross_entropy(stream_, c); });
  }
  void square_sums(std::span<const Run> runs, double* sums) override {
    run([] { return "square sums"; }, [&] { cuda::square_sums(stream_, runs, sums); });
  }
  void adamw(std::span<const AdamTensor> tensors, const element::AdamSettings& settings,
             const element::StepTotals* totals) override {
    run([] { return "adamw"; }, [&] { cuda::adamw(stream_, tensors, settings, totals); });
  }

  // With fewer tokens, the product for the input's gradient has too few tiles to fill a large GPU.
  int64_t head_chunk() const override { return 4096; }

 private:
  // Runs on other threads may share the GPU, and each thread has its own current one.
  std::unique_lock<std::mutex> take_turn() noexcept {
    cudaSetDevice(stream_.gpu());
    return std::unique_lock(mutex_);
  }

  template <class Label, class Work>
  void run(const Label& make_label, const Work& work) {
    const auto turn = take_turn();
    if (profile_) profile_->begin(make_label());
    work();
    if (profile_) profile_->end();
  }

  std::mutex mutex_;
  Stream stream_;
  Blas blas_;
  std::optional<Profile> profile_;
};

// Never destroyed: tensors may outlive main, and the CUDA runtime may not.
std::map<int, Backend>& backends() {
  static auto* const all = new std::map<int, Backend>;
  return *all;
}

void print_profiles() {
  try {
    for (auto& [gpu, backend] : backends()) {
      if (backend.profile()) std::fputs(backend.profile()->table().c_str(), stderr);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "No profile: %s\n", error.what());
  }
}

Backend& open(int gpu) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    refuse("The NVIDIA driver is too old for CUDA {}. Update it, or use --device cpu.",
           CUDART_VERSION / 1000);
  }
  if (status != cudaSuccess) {
    refuse(
        "The NVIDIA driver finds no usable GPU: {}. Check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES, or use --device cpu.",
        cudaGetErrorString(status));
  }
  if (gpu >= count) {
    refuse("There is no cuda:{}. This machine has {} {}, numbered from 0.", gpu, count,
           count == 1 ? "GPU" : "GPUs");
  }
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const auto [place, opened] = backends().try_emplace(gpu, gpu);
  if (opened && backends().size() == 1) std::atexit(print_profiles);
  return place->second;
}

}  // namespace

}  // namespace guardbit::detail::cuda

guardbit::Device* guardbit_open_cuda(int gpu) { return &guardbit::detail::cuda::open(gpu); }
