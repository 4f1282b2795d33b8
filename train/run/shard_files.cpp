#include "train/run/shard_files.h"

#include <climits>
#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "io/json_object.h"
#include "io/safetensors.h"

namespace guardbit::detail {
namespace {

// Well below the usual limit of 1024 descriptors.
constexpr size_t most_open_files = 256;

fs::path file_of(const fs::path& folder, int64_t rank) {
  return folder / fmt::format("rank-{}.safetensors", rank);
}

}  // namespace

std::string write_shard(const fs::path& folder, const Shards& shards,
                        std::span<const NamedShard> tensors) {
  const Mesh& mesh = shards.mesh();
  std::vector<TensorEntry> entries;
  for (const auto& [p, suffix, format, shard] : tensors) {
    // Of a tensor that is not cut, every tensor-parallel rank has the same copy.
    if (p->master.count() == 0 || mesh.tensor.rank() >= shards.placement(*p).cut.parts) continue;
    entries.push_back({p->name + suffix, p->master.shape(), format, shard});
  }
  const fs::path file = file_of(folder, mesh.world.rank());
  write_safetensors(file, entries);
  return hash_file(file);
}

Json index_of_shards(const Shards& shards, std::span<const NamedShard> tensors,
                     const std::vector<std::string>& checksums) {
  Json index{{"fsdp", shards.mesh().data.size()}, {"tp", shards.mesh().tensor.size()}};
  for (const NamedShard& tensor : tensors) {
    const Parameter* p = tensor.parameter;
    const Placement& place = shards.placement(*p);
    const Cut& cut = place.cut;
    index["tensors"][p->name] = {{"shape", cut.whole},     {"axis", cut.axis},
                                 {"parts", cut.parts},     {"fused", cut.fused},
                                 {"offset", place.offset}, {"chunk", shards.chunk(*p)}};
  }
  index["checksums"] = checksums;
  return index;
}

struct ShardFiles::State {
  struct Stored {
    Cut cut;
    int64_t offset = 0, chunk = 0;
  };

  fs::path folder;
  int64_t fsdp = 1, tp = 1;
  std::vector<std::string> checksums;
  std::map<std::string, Stored> tensors;
  std::map<int64_t, Safetensors> open;

  bool makes_sense(const Stored& t) const {
    const Cut& cut = t.cut;
    const bool cut_evenly = cut.parts == tp && cut.axis < std::ssize(cut.whole) &&
                            cut.whole.size() <= 2 && cut.whole[cut.axis] % (tp * cut.fused) == 0;
    return (cut.parts == 1 || cut_evenly) && t.offset <= t.chunk * fsdp - cut.count();
  }

  // Elements [begin, end) of one tensor-parallel part.
  Tensor read(const std::string& name, const Stored& t, int part, int64_t begin, int64_t end) {
    Tensor out = Tensor::empty({0}, fp32);
    for (int64_t at = begin; at < end;) {
      const auto owner = int((t.offset + at) / t.chunk);
      const Range held = owned_range(t.offset, t.cut.count(), t.chunk, owner);
      const int64_t rank = owner * tp + part, stop = std::min(end, held.end);
      if (open.size() >= most_open_files) open.clear();
      const Safetensors& file = open.try_emplace(rank, file_of(folder, rank)).first->second;
      const Tensor piece =
          file.at(name, {held.count()}).source()(at - held.begin, stop - held.begin);
      if (at == begin) out = Tensor::empty({end - begin}, piece.format());
      out.sliced(0, at - begin, stop - begin).assign(piece);
      at = stop;
    }
    return out;
  }
};

ShardFiles::ShardFiles(const fs::path& folder, const Json& index) {
  const std::string where = (folder / "state.json").string();
  const JsonObject mesh(index, where);
  state_ = std::make_shared<State>(State{folder, mesh.integer("fsdp", 1, INT_MAX),
                                         mesh.integer("tp", 1, INT_MAX), mesh.texts("checksums")});
  if (std::ssize(state_->checksums) != state_->fsdp * state_->tp) {
    mesh.reject("checksums", "It must have one for each rank.");
  }
  for (const auto& [name, entry] : index.at("tensors").items()) {
    const JsonObject t(entry, fmt::format("{}, tensor \"{}\"", where, name));
    const Cut cut{t.integers("shape"), int(t.integer("axis", 0, 1)),
                  int(t.integer("parts", 1, INT_MAX)), int(t.integer("fused", 1, INT_MAX))};
    state_->tensors[name] = {cut, t.integer("offset", 0, INT64_MAX / 2),
                             t.integer("chunk", 1, INT64_MAX / 2 / state_->fsdp)};
  }
}

void ShardFiles::require_intact(const Group& readers) const {
  const State& s = *state_;
  for (int64_t rank = readers.rank(); rank < s.fsdp * s.tp; rank += readers.size()) {
    const fs::path file = file_of(s.folder, rank);
    if (hash_file(file) == s.checksums[rank]) continue;
    refuse("{} is not as it was saved. Remove its folder to go on from the checkpoint before it.",
           file.string());
  }
}

Source ShardFiles::source(const Parameter& parameter, std::string_view suffix) const {
  const auto found = state_->tensors.find(parameter.name);
  if (found == state_->tensors.end() || found->second.cut.whole != parameter.shape ||
      !state_->makes_sense(found->second)) {
    refuse("{} has no usable tensor \"{}\" of the shape {}. Use another checkpoint.",
           state_->folder.string(), parameter.name, to_string(parameter.shape));
  }
  const State::Stored& stored = found->second;
  std::vector<Source> parts(stored.cut.parts);
  for (int part = 0; part < stored.cut.parts; ++part) {
    parts[part] = [state = state_, name = parameter.name + std::string(suffix), &stored, part](
                      int64_t begin, int64_t end) {
      return state->read(name, stored, part, begin, end);
    };
  }
  return stored.cut.join(std::move(parts));
}

void ShardFiles::close() const { state_->open.clear(); }

}  // namespace guardbit::detail
