#include "ops/cuda/backend.h"

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>

#include "engine/error.h"
#include "ops/cuda/blas.h"
#include "ops/cuda/launches.h"

namespace guardbit::detail::cuda {
namespace {

// What a GPU's two devices share.
struct Gpu {
  explicit Gpu(int index) : stream(index), blas(stream) {}

  std::mutex mutex;
  Stream stream;
  Blas blas;
};

class Backend final : public Kernels {
 public:
  // The fast device names the exact one, which names none.
  Backend(Gpu& gpu, Backend* exact) : gpu_(gpu), stream_(gpu.stream), exact_(exact) {}

  std::string_view name() const override { return "cuda"; }
  std::string description() const override {
    return fmt::format("{}, sm_{}{}", stream_.gpu_name(), stream_.capability(),
                       is_exact() ? ", exact" : "");
  }
  Device& exact() override { return is_exact() ? *this : *exact_; }
  int gpu() const override { return stream_.gpu(); }
  bool has_tensor_cores_for(const Format& type) const override {
    return !is_exact() && cuda::has_tensor_cores_for(stream_, type);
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
    run(&Stream::upload, to, from, bytes);
  }
  void download(void* to, const void* from, int64_t bytes) override {
    run(&Stream::download, to, from, bytes);
  }
  void synchronize() override { run(&Stream::synchronize); }
  void* queue() const override { return stream_.handle(); }
  void order(void* earlier, void* later) override { run(&Stream::order, earlier, later); }
  void zero(void* data, int64_t bytes) override {
    const auto turn = take_turn();
    check(cudaMemsetAsync(data, 0, bytes, stream_.handle()), "clear memory");
  }

  void convert(const View& from, const View& to) override {
    if (std::count(from.shape.begin(), from.shape.begin() + from.rank, 0) > 0) return;
    const auto turn = take_turn();
    cuda::convert(stream_, from, to);
  }
  void add(std::span<const Array> terms, Array out, int64_t count) override {
    run(cuda::add, terms, out, count);
  }
  void block_maxima(const Blocks& in, Counted counted, Array maxima) override {
    run(cuda::block_maxima, in, counted, maxima);
  }
  void block_scales(const ScaleBlocks& s) override { run(cuda::block_scales, s); }
  void round_blocks(const RoundBlocks& r) override { run(cuda::round_blocks, r); }
  void hadamard(const Blocks& in, Array out) override { run(cuda::hadamard, in, out); }
  void pack_rows(const PackRows& p) override { run(cuda::pack_rows, p); }
  void unpack(const Unpack& u) override { run(cuda::unpack, u); }
  bool multiplies_codes(const Format& a, const Format& b) const override {
    return is_exact() ? has_byte_codes(a) && has_byte_codes(b)
                      : cuda::multiplies_codes(stream_, a, b);
  }
  void gemm(const Gemm& g) override { run(cuda::gemm, gpu_.blas, g, is_exact()); }
  bool scaling_gemms(std::span<const ScalingGemm> all) override {
    const auto turn = take_turn();
    return !is_exact() && fp8_gemms(stream_, gpu_.blas, all);
  }
  void map(const Map& m) override { run(cuda::map, m); }
  void reduce(const Reduce& r) override { run(is_exact() ? exact_reduce : cuda::reduce, r); }
  void dropout(const Dropout& d) override { run(cuda::dropout, d); }
  void gather_rows(const GatherRows& g) override { run(cuda::gather_rows, g); }
  void scatter_rows(const ScatterRows& s) override { run(cuda::scatter_rows, s); }
  void norm(const RowNorm& n, Array y) override { run(is_exact() ? exact_norm : cuda::norm, n, y); }
  void norm_gradient(const RowNorm& n, const NormGradient& g) override {
    run(is_exact() ? exact_norm_gradient : cuda::norm_gradient, n, g);
  }
  void rope(const Rope& r) override { run(cuda::rope, r); }
  void attention(const Attention& a) override {
    if (is_exact()) return run(exact_attention, a);
    run(can_fuse(stream_, a) ? fused_attention : plain_attention, a);
  }
  void attention_gradient(const Attention& a, const AttentionGradient& g) override {
    if (is_exact()) return run(exact_attention_gradient, a, g);
    run(can_fuse(stream_, a, g) ? fused_attention_gradient : plain_attention_gradient, a, g);
  }
  void softmax(const Softmax& s) override { run(is_exact() ? exact_softmax : cuda::softmax, s); }
  void cross_entropy(const CrossEntropy& c) override {
    run(is_exact() ? exact_cross_entropy : cuda::cross_entropy, c);
  }
  void digest(std::span<const Run> runs) override { run(cuda::digest, runs); }
  void round_sum(const double* digits, double* value) override {
    run(cuda::round_sum, digits, value);
  }
  void adamw(std::span<const AdamTensor> tensors, const element::AdamSettings& settings,
             const element::StepTotals* totals) override {
    run(cuda::adamw, tensors, settings, totals);
  }

  // With fewer tokens, the product for the input's gradient has too few tiles to fill a large GPU.
  int64_t head_chunk() const override { return is_exact() ? exact_head_chunk : 4096; }

 private:
  bool is_exact() const { return exact_ == nullptr; }

  // Runs on other threads may share the GPU, and each thread has its own current one.
  std::unique_lock<std::mutex> take_turn() noexcept {
    cudaSetDevice(stream_.gpu());
    return std::unique_lock(gpu_.mutex);
  }

  template <class Work, class... Arguments>
  void run(const Work& work, Arguments&&... arguments) {
    const auto turn = take_turn();
    std::invoke(work, stream_, arguments...);
  }

  Gpu& gpu_;
  Stream& stream_;
  Backend* exact_;
};

struct Devices {
  explicit Devices(int index) : gpu(index) {}

  Gpu gpu;
  Backend exact{gpu, nullptr}, fast{gpu, &exact};
};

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
  // Never destroyed: tensors may outlive main, and the CUDA runtime may not.
  static auto& backends = *new std::map<int, Devices>;
  return backends.try_emplace(gpu, gpu).first->second.fast;
}

}  // namespace

}  // namespace guardbit::detail::cuda

guardbit::Device* guardbit_open_cuda(int gpu) { return &guardbit::detail::cuda::open(gpu); }
