#pragma once

// The rule for all that a command writes. It never replaces or removes an input. It replaces
// nothing else without --overwrite, and then only what Guardbit wrote.

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "io/files.h"

namespace guardbit {

/// What Guardbit writes into one kind of folder. Any other file in such a folder is the user's.
struct FolderKind {
  /// A JSON file that shows that Guardbit wrote the folder. Where other tools use its name too, it
  /// must have this key.
  struct Marker {
    const char *file, *key;
  };

  std::string_view noun;
  std::vector<Marker> markers;
  /// Patterns as in Bash, with `+([0-9])` for a number.
  std::vector<const char*> files;
  std::vector<std::pair<const char*, const FolderKind*>> folders;

  bool describes(const fs::path& folder) const;
};

extern const FolderKind checkpoint_folder, export_folder, run_folder, comparison_folder,
    diagnosis_folder, benchmark_folder, lesson_folder;

struct OutputRules {
  /// The files and folders that the command reads.
  std::vector<fs::path> inputs;
  bool overwrite = false;
};

/// Refuses a folder that a command may not write. Returns the bytes that it would replace.
double check_output(const fs::path& folder, const FolderKind& kind, const OutputRules& rules);

/// Refuses to write this many more bytes where they do not fit. `advice` says how to need fewer.
void require_room(const fs::path& path, double bytes, std::string_view advice = {});

/// Checks and locks a result that is one file. `is_own` tells from a file's first line whether this
/// command wrote it.
std::unique_ptr<OutputFile> open_output(const fs::path& path, const OutputRules& rules,
                                        const std::function<bool(std::string_view)>& is_own);

/// Removes what Guardbit wrote there, and then the folder if it is empty.
void remove_output(const fs::path& folder, const FolderKind& kind);

/// A command's folder, which no other command can open while this lives. If it made the folder and
/// nothing was written, it removes it again.
class LockedFolder {
 public:
  /// Removes the drafts that a killed command has left.
  LockedFolder(fs::path path, const FolderKind& kind);
  ~LockedFolder();
  LockedFolder(const LockedFolder&) = delete;
  LockedFolder& operator=(const LockedFolder&) = delete;

  const fs::path& path() const { return path_; }

  /// Removes what an earlier command wrote. Call `check_output` first.
  void clear();
  /// Gives the files that have been written again since `clear` their old permissions.
  void restore_permissions();

 private:
  fs::path path_;
  const FolderKind& kind_;
  bool is_new_;
  int lock_;
  std::map<fs::path, fs::perms> permissions_;
};

/// Files that appear together: fill `path()`, and `commit` puts them in the place of what Guardbit
/// wrote to the folder before. A new folder appears whole or not at all.
class OutputFolder {
 public:
  OutputFolder(fs::path folder, const FolderKind& kind);
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  const fs::path& path() const { return draft_; }
  /// The same, for other processes that help to fill it.
  static fs::path draft_of(const fs::path& folder);
  void commit();

 private:
  fs::path folder_, draft_;
  const FolderKind& kind_;
};

/// Makes the first of runs/1, runs/2, ... that is not there, so that no other command picks it.
fs::path new_run_folder();

}  // namespace guardbit
