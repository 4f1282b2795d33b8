// How a key-value cache holds its tensors.

#include "engine/context.h"
#include "engine/formats/packing.h"
#include "ops/transformer.h"

namespace guardbit {

using namespace detail;

Tensor to_cache(const Tensor& x, Format Formats::* role, int64_t head_size, int64_t past) {
  const Ambient& now = ambient();
  if (now.recipe == nullptr || now.tape != nullptr) return x;
  const Formats& formats = now.frame->formats;
  const Format& format = formats.*role;
  if (format == formats.compute) return x;

  const Seed seed = now.frame->seed.with(role == &Formats::cached_key ? "key" : "value");
  const int64_t width = x.size(1);
  const Split split = x.split().with_run(width);
  if (!can_pack(format)) return rounded(x, format, seed, past * width, split);
  const Tensor heads = x.reshaped({x.count() / head_size, head_size});
  return pack(quantised(heads, format, seed, past * width, {.split = split, .rows_alone = true}),
              packed(format));
}

Tensor from_cache(const Tensor& held, int64_t tokens) {
  if (held.format().storage != Storage::packed) return held;
  return held.to(ambient().frame->formats.compute).reshaped({tokens, held.count() / tokens});
}

}  // namespace guardbit
