#pragma once

// A checkpoint's tensors: a file from each rank, which any mesh can read.

#include <memory>
#include <span>

#include "dist/shards.h"
#include "io/json.h"

namespace guardbit::detail {

/// This rank's shard of a tensor that is shaped like a parameter, and is named as it plus `suffix`.
struct NamedShard {
  const Parameter* parameter;
  std::string suffix;
  Format format;
  /// Called as it is written, so that only one tensor at a time need be unpacked.
  std::function<Tensor()> shard;
};

/// Writes this rank's `rank-R.safetensors`, and returns its checksum.
std::string write_shard(const fs::path& folder, const Shards& shards,
                        std::span<const NamedShard> tensors);
/// Says where in those files each element is. `checksums` has one for each rank.
Json index_of_shards(const Shards& shards, std::span<const NamedShard> tensors,
                     const std::vector<std::string>& checksums);

/// Copies share their open files.
class ShardFiles {
 public:
  /// Throws nlohmann's exceptions on an index of the wrong form.
  ShardFiles(const fs::path& folder, const Json& index);

  /// Refuses a file among this rank's share of them that fails its checksum.
  void require_intact(const Group& readers) const;
  /// The whole tensor. It opens only the files that hold what it is asked for.
  Source source(const Parameter& parameter, std::string_view suffix = {}) const;
  /// So that the space of a checkpoint that is removed later comes back.
  void close() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace guardbit::detail
