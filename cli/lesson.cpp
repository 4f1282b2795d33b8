// The command lesson.

#include "lab/lessons/lesson.h"

#include <nlohmann/json.hpp>

#include "cli/options.h"
#include "engine/error.h"
#include "engine/parallel.h"
#include "engine/text.h"

namespace guardbit::cli {
namespace {

void list_lessons(bool as_json) {
  Json json;
  for (const Lesson& lesson : lessons()) {
    json["lessons"].push_back({{"name", lesson.name}, {"summary", lesson.summary}});
    if (!as_json) fmt::print("  {:21}{}\n", lesson.name, lesson.summary);
  }
  fmt::print("{}\n", as_json ? json.dump(2)
                             : "\n`guardbit lesson NAME` runs one, in a few seconds and offline.");
}

const Lesson& find_lesson(const std::string& typed) {
  std::string name = lower_case(typed);
  std::replace(name.begin(), name.end(), '_', '-');
  std::vector<std::string> names;
  for (const Lesson& lesson : lessons()) {
    if (lesson.name == name) return lesson;
    names.emplace_back(lesson.name);
  }
  refuse("there is no lesson \"{}\". {}", typed, choices(name, names));
}

}  // namespace

int lesson_command(Options& o) {
  if (o.lesson.empty()) {
    list_lessons(o.json);
    return 0;
  }
  const Lesson& lesson = find_lesson(o.lesson);
  check(o.settings);
  // The models are too small for a second thread to pay.
  set_thread_count(int(o.settings.threads.value_or(1)));

  std::string text;
  const auto show = [&](std::string_view more) {
    text += more;
    if (!o.json) fmt::print("{}", more);
  };
  show(fmt::format("{}: {}\n", lesson.name, lesson.summary));
  Board board(show);
  lesson.run(board);
  if (!o.json) return 0;
  Json json{{"name", lesson.name}, {"text", text}};
  for (const auto& [row, column, value] : board.figures()) json["figures"][row][column] = value;
  fmt::print("{}\n", json.dump(2));
  return 0;
}

}  // namespace guardbit::cli
