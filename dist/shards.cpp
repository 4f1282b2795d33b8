// Loading shards, and putting them together again. Their use in a step is in fsdp.cpp.

#include <algorithm>
#include <utility>

#include "dist/bucket_shard.h"
#include "engine/error.h"
#include "engine/formats/packing.h"
#include "engine/formats/quantise.h"
#include "engine/parallel.h"

namespace guardbit {
namespace {

// Loading needs no more memory than the shards themselves and this many elements.
constexpr int64_t piece_size = 1 << 20;

Layout resolved_layout(Module& model, const ShardingPlan& plan, const Recipe& recipe,
                       MeshShape mesh) {
  resolve(model, recipe);
  return {model, plan, mesh};
}

// Calls `take(first row, rows)` on the pieces that cover `rows` of one part.
void read_pieces(const Cut& cut, int part, const Source& source, Range rows, const Format& format,
                 const std::function<void(int64_t, const Tensor&)>& take) {
  const int64_t step = std::max<int64_t>(1, piece_size / (cut.width() * cut.parts));
  for (int64_t row = rows.begin; row < rows.end; row += step) {
    take(row, cut.rows(source, part, row, std::min(rows.end, row + step), format));
  }
}

Range rows_covering(Range elements, int64_t width) {
  if (elements.count() == 0) return {};
  return {elements.begin / width, ceil_div(elements.end, width)};
}

// Copies the overlap of two runs of elements, which start at the given places of one axis.
void copy_overlap(const Tensor& from, int64_t from_start, const Tensor& to, int64_t to_start) {
  const int64_t begin = std::max(from_start, to_start);
  const int64_t end = std::min(from_start + from.count(), to_start + to.count());
  if (begin >= end) return;
  to.sliced(0, begin - to_start, end - to_start)
      .assign(from.sliced(0, begin - from_start, end - from_start));
}

}  // namespace

Tensor Shards::BucketShard::view(const Tensor& all, const Placement& member) {
  const Format& format = member.parameter->value_format();
  const Shape shape = member.cut.shape();
  const Tensor scales =
      format == int8 ? all.reinterpreted(member.scales_offset, {shape[0]}, fp32) : Tensor();
  return all.reinterpreted(member.offset * element_bytes(all.format()), shape, format, scales);
}

Tensor Shards::BucketShard::shard(const Tensor& chunk, const Placement& member, int rank) const {
  const Range own = owned_range(member.offset, member.cut.count(), bucket->chunk, rank);
  const int64_t start = own.count() > 0 ? member.offset + own.begin - rank * bucket->chunk : 0;
  return chunk.sliced(0, start, start + own.count());
}

Shards::Shards(Module& model, const ShardingPlan& plan, const Recipe& recipe, Device& device,
               Mesh mesh)
    : device_(device),
      mesh_(std::move(mesh)),
      layout_(resolved_layout(model, plan, recipe, mesh_.shape())) {
  for (const Layout::Stage& stage : layout_.stages) {
    std::vector<BucketShard>& buckets = buckets_.emplace_back(stage.buckets.size());
    for (size_t i = 0; i < buckets.size(); ++i) {
      buckets[i].bucket = &stage.buckets[i];
      load(buckets[i]);
    }
  }
  const auto peers = std::make_shared<Group>(mesh_.tensor);
  for (const Layout::SplitLayer& each : layout_.split_layers) {
    const Split features{peers->rank(), peers->size(), placement(*each.layer->weight).cut.run(),
                         peers.get()};
    each.layer->split = {each.by_inputs, features, peers};
  }
  for (Parameter* parameter : model.parameters()) {
    if (parameter->trainable) trained_.push_back(parameter);
  }
  if (mesh_.data.size() == 1) return;
  for (const size_t stage : layout_.turns) {
    layout_.stages[stage].module->on_enter = [this, stage](Pass pass) { enter(stage, pass); };
  }
}

Shards::~Shards() {
  if (mesh_.data.size() == 1) return;
  for (const size_t stage : layout_.turns) {
    layout_.stages[stage].module->on_enter = nullptr;
  }
}

void Shards::load(BucketShard& local) {
  const Bucket& bucket = *local.bucket;
  local.values = Tensor::zeros({bucket.chunk}, bucket.format, device_);
  for (const Placement& member : bucket.members) {
    Parameter& parameter = *member.parameter;
    places_[&parameter] = {&local, &member};
    parameter.gradient = {};
    if (bucket.trainable) {
      parameter.value_shard = local.shard(local.values, member, mesh_.data.rank());
      const Format& weights = parameter.formats.weights;
      parameter.first = range(parameter).begin;
      const Cut& cut = member.cut;
      parameter.split = cut.parts == 1 ? Split{}
                                       : Split{mesh_.tensor.rank(), cut.parts,
                                               cut.run() * (cut.axis == 0 ? cut.width() : 1)};
      parameter.master = read(parameter, parameter.source, carrier(weights));
      if (is_scaled(weights))
        parameter.master = rounded(parameter.master, weights, {}, parameter.first, parameter.split);
      parameter.value_shard.assign(parameter.master);
      if (bucket.format == weights) {
        parameter.master = std::exchange(parameter.value_shard, {});
      }
    } else {
      load_frozen(local, member);
    }
    if (mesh_.data.size() == 1) {
      parameter.value = BucketShard::view(local.values, member);
    } else {
      parameter.value = Tensor::empty(member.cut.shape(), parameter.value_format(), device_);
      parameter.value.rebind({});
    }
    parameter.value.set_owner(&parameter);
  }
}

void Shards::load_frozen(const BucketShard& local, const Placement& member) const {
  const Format& format = member.parameter->value_format();
  const int64_t chunk = local.bucket->chunk, height = member.cut.count() / member.cut.width();
  const int64_t row_bytes = detail::tensor_bytes({1, member.cut.width()}, format);
  const int64_t scale_bytes = format == int8 ? element_bytes(fp32) : 0;
  const int rank = mesh_.data.rank();

  // A rank reads each row of which it holds a code or the scale.
  Range rows =
      rows_covering(owned_range(member.offset, height * row_bytes, chunk, rank), row_bytes);
  const Range scaled = rows_covering(
      owned_range(member.scales_offset, height * scale_bytes, chunk, rank), scale_bytes);
  if (rows.count() == 0) rows = scaled;
  if (scaled.count() > 0)
    rows = {std::min(rows.begin, scaled.begin), std::max(rows.end, scaled.end)};

  const auto put = [&](const Tensor& piece, int64_t offset) {
    const Tensor bytes = piece.reinterpreted(0, {piece.bytes()}, local.bucket->format);
    copy_overlap(bytes, offset, local.values, rank * chunk);
  };
  const Parameter& parameter = *member.parameter;
  const Cut& cut = member.cut;
  const int part = mesh_.tensor.rank();
  if (format.storage == Storage::packed && rows.count() > 0) {
    // A scale may span rows, so the whole matrix is read.
    const detail::Part own{{rows.count(), cut.width()},
                           cut.axis == 1 ? part * cut.width() : 0,
                           [&](int64_t i) { return cut.whole_row(part, rows.begin + i); }};
    return put(detail::pack(parameter.frozen_codes(), format, own),
               member.offset + rows.begin * row_bytes);
  }
  read_pieces(cut, part, parameter.frozen_source(), rows, format,
              [&](int64_t row, const Tensor& piece) {
                put(piece, member.offset + row * row_bytes);
                if (piece.scales()) put(piece.scales(), member.scales_offset + row * scale_bytes);
              });
}

const Placement& Shards::placement(const Parameter& parameter) const {
  return *places_.at(&parameter).second;
}

int64_t Shards::chunk(const Parameter& parameter) const {
  return places_.at(&parameter).first->bucket->chunk;
}

Range Shards::range(const Parameter& parameter) const {
  const Placement& member = placement(parameter);
  return owned_range(member.offset, member.cut.count(), chunk(parameter), mesh_.data.rank());
}

Tensor Shards::read(const Parameter& parameter, const Source& source, const Format& format) const {
  const Cut& cut = placement(parameter).cut;
  const Range own = range(parameter);
  Tensor out = Tensor::empty({own.count()}, format, device_);
  read_pieces(cut, mesh_.tensor.rank(), source, rows_covering(own, cut.width()), format,
              [&](int64_t row, const Tensor& piece) {
                copy_overlap(piece.reshaped({piece.count()}), row * cut.width(), out, own.begin);
              });
  return out;
}

Tensor Shards::whole(const Parameter& parameter, const Tensor& shard) const {
  const Placement& member = placement(parameter);
  const Cut& cut = member.cut;
  Tensor part = shard;
  if (mesh_.data.size() > 1) {
    // Shards differ in size, and a collective's pieces may not. They travel a bounded length at a
    // time, since the padding could otherwise be many times the tensor.
    part = Tensor::empty({cut.count()}, shard.format(), device_);
    const int64_t longest = std::min(chunk(parameter), cut.count());
    const int64_t step = std::min(longest, ceil_div(16 * piece_size, mesh_.data.size()));
    for (int64_t at = 0; at < longest; at += step) {
      const Tensor padded = Tensor::zeros({step}, shard.format(), device_);
      copy_overlap(shard, 0, padded, at);
      const Tensor all = mesh_.data.all_gather(padded).get();
      for (int rank = 0; rank < mesh_.data.size(); ++rank) {
        const Range own = owned_range(member.offset, cut.count(), chunk(parameter), rank);
        copy_overlap(all.sliced(0, rank, rank + 1).reshaped({step}), at,
                     part.sliced(0, own.begin, own.end), 0);
      }
    }
  }
  if (cut.parts == 1) return part.to(cpu()).reshaped(cut.whole);
  const Tensor all = mesh_.tensor.all_gather(part).get().to(cpu());
  std::vector<Source> parts(cut.parts);
  for (int i = 0; i < cut.parts; ++i) parts[i] = tensor_source(all.sliced(0, i, i + 1));
  return cut.join(std::move(parts))(0, parameter.count()).reshaped(cut.whole);
}

}  // namespace guardbit
