#include "train/run/outputs.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <set>

#include "engine/error.h"
#include "engine/text.h"

namespace guardbit {

const FolderKind checkpoint_folder{"checkpoint",
                                   {{"state.json", "clean_steps"}},
                                   {"rank-+([0-9]).safetensors", "checksums.txt", "run.json"}};
const FolderKind export_folder{
    "model",
    {{"guardbit.json", ""}},
    {"config.json", "model.safetensors", "adapter_config.json", "adapter_model.safetensors",
     "generation_config.json", "tokenizer.json", "tokenizer_config.json"}};
const FolderKind run_folder{"run",
                            {{"run.json", "base_seed"}},
                            {"metrics.jsonl", "hashes.jsonl", "summary.json", "report.html",
                             "held_out.jsonl", "telemetry.jsonl", "first_nonfinite.json"},
                            {{"model", &export_folder},
                             {"adapter", &export_folder},
                             {"diverged", &checkpoint_folder},
                             {"checkpoints/step-+([0-9])", &checkpoint_folder}}};
const FolderKind comparison_folder{
    "comparison",
    {{"compare.json", "held_out"}, {"progress.json", "recipes"}},
    {"report.html", "runs.csv"},
    {{"recipe-+([0-9])/?(lr-+([-+.e0-9])-)seed-?(-)+([0-9])", &run_folder}}};
const FolderKind diagnosis_folder{
    "diagnosis", {{"diagnosis.json", "first_nonfinite"}}, {"report.html"}};
const FolderKind benchmark_folder{
    "benchmark",
    {{"bench.json", "peers"}},
    {"report.html", "bench.csv", "values/+([0-9])/@(values|model).safetensors",
     "values/+([0-9])/@(config|generation_config|tokenizer|tokenizer_config).json"}};
const FolderKind lesson_folder{"lesson", {{"lesson.json", "figures"}}, {"report.html"}};

namespace {

using Paths = std::vector<fs::path>;

constexpr const char* inner_draft = "guardbit.partial";
// The number is how format version 1 named the draft of a file.
constexpr std::string_view draft_ending = "@(.guardbit|.+([0-9])).partial";

std::string start_of(const fs::path& file) {
  std::string text(size_t{1} << 17, '\0');
  if (std::error_code absent; !fs::is_regular_file(file, absent)) return {};
  text.resize(std::ifstream(file).read(text.data(), std::ssize(text)).gcount());
  return text;
}

// A folder that cannot be listed must not be taken for an empty one.
Paths entries_of(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error && error != std::errc::no_such_file_or_directory &&
      error != std::errc::not_a_directory) {
    refuse("cannot read {}: {}.", folder.string(), error.message());
  }
  Paths paths(fs::begin(entries), fs::end(entries));
  std::sort(paths.begin(), paths.end());
  return paths;
}

Paths matching(const fs::path& folder, const fs::path& pattern) {
  Paths found{folder};
  for (const fs::path& part : pattern) {
    for (const fs::path& parent : std::exchange(found, {})) {
      for (const fs::path& path : entries_of(parent)) {
        if (fnmatch(part.c_str(), path.filename().c_str(), FNM_EXTMATCH) == 0)
          found.push_back(path);
      }
    }
  }
  return found;
}

void append(Paths& paths, const Paths& more) {
  paths.insert(paths.end(), more.begin(), more.end());
}

// What lies in a folder under the names that Guardbit uses there.
struct Contents {
  // In the order of removal: each folder's marker goes last, so that a kill leaves it recognisable.
  Paths own;
  Paths foreign, drafts;

  Contents(const fs::path& folder, const FolderKind& kind) { add(folder, kind, true); }

  void add(const fs::path& folder, const FolderKind& kind, bool may_be_own) {
    const bool is_own = may_be_own && kind.describes(folder);
    append(drafts, matching(folder, inner_draft));
    for (const auto& [pattern, inner] : kind.folders) {
      if (is_own) append(drafts, matching(folder, fmt::format("{}.partial", pattern)));
      for (const fs::path& path : matching(folder, pattern)) {
        const bool is_folder = fs::is_directory(fs::symlink_status(path));
        is_folder ? add(path, *inner, is_own) : foreign.push_back(path);
      }
    }
    std::vector<const char*> files = kind.files;
    for (const FolderKind::Marker& marker : kind.markers) files.push_back(marker.file);
    for (const char* pattern : files) {
      append(drafts, matching(folder, pattern + std::string(draft_ending)));
      for (const fs::path& path : matching(folder, pattern)) {
        (is_own && !fs::is_directory(path) ? own : foreign).push_back(path);
      }
    }
  }
};

// Files by device and inode, which no spelling of a path can change.
class Identities {
 public:
  void add(const fs::path& path) {
    // Both a link and what it leads to are needed to read it.
    for (const auto look : {stat, lstat}) {
      if (struct stat s{}; look(path.c_str(), &s) == 0) known_.emplace(s.st_dev, s.st_ino);
    }
  }

  bool has(const fs::path& path) const {
    struct stat s{};
    return stat(path.c_str(), &s) == 0 && known_.contains({s.st_dev, s.st_ino});
  }

 private:
  std::set<std::pair<dev_t, ino_t>> known_;
};

void discard(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (!error) return;
  fail("cannot remove {}: {}. Check the folder's permissions.", path.string(), error.message());
}

// Removes a file, and the folders up to `top` that this leaves empty.
void discard_below(const fs::path& top, const fs::path& file) {
  discard(file);
  for (fs::path at = file.parent_path(); !fs::equivalent(at, top) && rmdir(at.c_str()) == 0;) {
    at = at.parent_path();
  }
}

[[noreturn]] void refuse_input(const fs::path& path) {
  refuse("{} is an input of this command, and is never written or removed. Choose another output.",
         path.string());
}

[[noreturn]] void refuse_foreign(const fs::path& path) {
  refuse(
      "{} is in the way. It is not this command's own output, so even --overwrite leaves it. Move "
      "it, or choose another output.",
      path.string());
}

}  // namespace

bool FolderKind::describes(const fs::path& folder) const {
  return !folder.empty() && std::any_of(markers.begin(), markers.end(), [&](const Marker& marker) {
    const std::string start = start_of(folder / marker.file);
    return !start.empty() && start.find(fmt::format("\"{}", marker.key)) != std::string::npos;
  });
}

double check_output(const fs::path& folder, const FolderKind& kind, const OutputRules& rules) {
  Identities inputs;
  for (const fs::path& input : rules.inputs) inputs.add(input);
  if (inputs.has(folder)) refuse_input(folder);
  for (const FolderKind* other :
       {&checkpoint_folder, &run_folder, &export_folder, &comparison_folder, &diagnosis_folder,
        &benchmark_folder, &lesson_folder}) {
    if (other == &kind || !other->describes(folder)) continue;
    refuse("{} holds a {}. Choose another --out.", folder.string(), other->noun);
  }
  const Contents found(folder, kind);
  for (const fs::path& input : rules.inputs) {
    for (const fs::path& entry : entries_of(input)) inputs.add(entry);
  }
  for (const Paths* paths : {&found.own, &found.foreign, &found.drafts}) {
    for (const fs::path& path : *paths) {
      if (inputs.has(path)) refuse_input(path);
    }
  }
  if (!found.foreign.empty()) refuse_foreign(found.foreign[0]);
  // A `model` or `checkpoints` of the user's must not be mixed with a run's. Inside a comparison
  // they hold only what --overwrite has spared.
  for (const auto& [pattern, inner] : kind.folders) {
    if (kind.describes(folder) || comparison_folder.describes(folder.parent_path().parent_path()))
      break;
    for (const fs::path& path : matching(folder, *fs::path(pattern).begin())) {
      if (inner != &run_folder && !fs::is_empty(path)) refuse_foreign(path);
    }
  }
  if (!found.own.empty() && !rules.overwrite) {
    refuse("{} holds another {}. Add {}--overwrite to replace it, or choose another --out.",
           folder.string(), kind.noun, kind.folders.empty() ? "" : "--resume to carry it on or ");
  }
  double bytes = 0;
  for (const fs::path& path : found.own) {
    if (struct stat s{}; lstat(path.c_str(), &s) == 0) bytes += double(s.st_size);
  }
  return bytes;
}

void require_room(const fs::path& path, double bytes, std::string_view advice) {
  std::error_code error;
  fs::path nearest = fs::absolute(path);
  while (!fs::exists(nearest, error) && nearest.has_relative_path())
    nearest = nearest.parent_path();
  const fs::space_info space = fs::space(nearest, error);
  // File systems that have no fixed size report none.
  if (error || space.capacity == 0 || bytes <= double(space.available)) return;
  refuse("{} needs {} more on disk, and only {} is free. Make room, or write elsewhere.{}{}",
         path.string(), byte_size(bytes), byte_size(double(space.available)),
         advice.empty() ? "" : " ", advice);
}

std::unique_ptr<OutputFile> open_output(const fs::path& path, const OutputRules& rules,
                                        const std::function<bool(std::string_view)>& is_own) {
  if (path.empty()) refuse("the name of the file to write is empty.");
  Identities inputs;
  for (const fs::path& input : rules.inputs) inputs.add(input);
  for (const fs::path& written : {path, OutputFile::draft_of(path)}) {
    if (inputs.has(written)) refuse_input(written);
  }
  auto file = std::make_unique<OutputFile>(path, OutputFile::IfBusy::refuse);
  // An empty file, as mktemp makes, has nothing to lose.
  if (std::error_code absent; !fs::exists(path, absent) || fs::is_empty(path)) return file;
  if (!is_own(split(start_of(path), '\n')[0])) refuse_foreign(path);
  if (!rules.overwrite) {
    refuse("{} is already there. Add --overwrite, or name another file.", path.string());
  }
  return file;
}

void remove_output(const fs::path& folder, const FolderKind& kind) {
  const Contents found(folder, kind);
  if (!found.own.empty() && found.own.size() == entries_of(folder).size()) {
    // All at once, so that a kill leaves no half of it under its name.
    const fs::path draft = folder.string() + ".partial";
    move_into_place(folder, draft);
    return discard(draft);
  }
  for (const fs::path& path : found.own) discard(path);
}

LockedFolder::LockedFolder(fs::path path, const FolderKind& kind)
    : path_(std::move(path)), kind_(kind) {
  std::error_code error;
  is_new_ = fs::create_directories(path_, error);
  lock_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (lock_ < 0) {
    refuse("cannot make the folder {}: {}. Choose another --out.", path_.string(),
           error ? error.message() : std::strerror(errno));
  }
  try {
    // Some network file systems have no locks. Only a lock that is really held stops the command.
    if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      refuse("another process is writing to {}. Wait for it, or choose another --out.",
             path_.string());
    }
    for (const fs::path& draft : Contents(path_, kind_).drafts) discard_below(path_, draft);
  } catch (...) {
    close(lock_);
    throw;
  }
}

LockedFolder::~LockedFolder() {
  restore_permissions();
  if (is_new_) rmdir(path_.c_str());
  close(lock_);
}

void LockedFolder::clear() {
  const Paths own = Contents(path_, kind_).own;
  for (const fs::path& path : own) {
    for (const fs::path& kept : {path, path.parent_path()}) {
      permissions_[kept] = fs::status(kept).permissions();
    }
  }
  for (const fs::path& path : own) discard_below(path_, path);
}

void LockedFolder::restore_permissions() {
  std::erase_if(permissions_, [](const auto& entry) {
    return chmod(entry.first.c_str(), mode_t(entry.second)) == 0;
  });
}

// A folder that is there already may be a mount point, or lie where nothing else can be written.
fs::path OutputFolder::draft_of(const fs::path& folder) {
  std::error_code absent;
  return fs::exists(folder, absent) ? folder / inner_draft : fs::path(folder.string() + ".partial");
}

OutputFolder::OutputFolder(fs::path folder, const FolderKind& kind)
    : folder_(std::move(folder)), draft_(draft_of(folder_)), kind_(kind) {
  std::error_code error;
  fs::create_directories(draft_, error);
  if (error) throw WriteError(folder_, error);
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  fs::remove_all(draft_, ignored);
}

void OutputFolder::commit() {
  if (draft_.filename() != inner_draft) return move_into_place(draft_, folder_);
  for (const fs::path& old : Contents(folder_, kind_).own) {
    if (!fs::exists(draft_ / old.filename())) discard(old);
  }
  for (const fs::path& file : entries_of(draft_)) move_into_place(file, folder_ / file.filename());
}

fs::path new_run_folder() {
  mkdir("runs", 0777);
  for (int number = 1;; ++number) {
    fs::path path = fmt::format("runs/{}", number);
    if (mkdir(path.c_str(), 0777) == 0) return path;
    if (errno != EEXIST) {
      refuse("cannot make the folder {}: {}. Give an --out.", path.string(), std::strerror(errno));
    }
  }
}

}  // namespace guardbit
