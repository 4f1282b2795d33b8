// The command lesson.

#include "lab/lessons/lesson.h"

#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "engine/parallel.h"
#include "engine/text.h"
#include "lab/report/report.h"

namespace guardbit::cli {
namespace {

void list_lessons(bool as_json) {
  Json json;
  for (const Lesson& lesson : lessons()) {
    json["lessons"].push_back({{"name", lesson.name}, {"summary", lesson.summary}});
    if (!as_json) fmt::print("  {:21}{}\n", lesson.name, lesson.summary);
  }
  fmt::print("{}\n",
             as_json
                 ? json.dump(2)
                 : "\n`guardbit lesson NAME` runs one, in a few seconds and offline.\n`guardbit "
                   "lesson NAME --help` lists the numbers that you can change.");
}

[[noreturn]] void refuse_unknown(const std::string& typed) {
  std::vector<std::string> names;
  for (const Lesson& lesson : lessons()) names.emplace_back(lesson.name);
  refuse("there is no lesson \"{}\". {}", typed, choices(lower_case(typed), names));
}

}  // namespace

int lesson_command(Options& o) {
  if (o.lesson.empty()) {
    if (o.has("out")) refuse("--out is for one lesson's page. Name the lesson.");
    list_lessons(o.json);
    return 0;
  }
  const Lesson* const lesson = find_lesson(o.lesson);
  if (lesson == nullptr) refuse_unknown(o.lesson);
  check(o.settings);
  // The models are too small for a second thread to pay.
  set_thread_count(int(o.settings.threads.value_or(1)));
  std::optional<LockedFolder> folder;
  if (!o.out.empty()) {
    folder.emplace(o.out, lesson_folder);
    check_output(o.out, lesson_folder, {{}, o.overwrite});
  }

  const Board board = teach(*lesson, o.lesson_flags, [&](std::string_view text) {
    if (!o.json) fmt::print("{}", text);
  });
  const std::string json = board.json(lesson->name, lesson->summary);
  if (o.json) fmt::print("{}", json);
  if (!folder) return 0;
  folder->clear();
  write_file(o.out / "lesson.json", json);
  write_lesson_report(o.out / "report.html", json);
  folder->restore_permissions();
  say(fmt::format("The page is {}", (o.out / "report.html").string()));
  return 0;
}

}  // namespace guardbit::cli
