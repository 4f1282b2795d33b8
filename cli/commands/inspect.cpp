// The commands that load no weights: tokenize, rows and selftest.

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "ops/reference/selftest.h"
#include "train/data/questions.h"
#include "train/data/read_text.h"

namespace guardbit::cli {
namespace {

Tokenizer tokenizer_of(Settings& s) {
  if (run_folder.describes(s.model)) {
    if (holds_adapter(s.model)) std::swap(s.model, s.adapter);
    return assemble(s, Fetch::tokenizer).tokenizer;
  }
  ModelSpec spec = find_model(s.model, Fetch::tokenizer);
  return find_tokenizer(spec, s.tokenizer);
}

}  // namespace

int tokenize_command(Options& o) {
  require(o, "data", "a text file");
  Settings& s = o.settings;
  set_up(s);
  if (s.data.size() > 1) refuse("tokenize takes one file, and --data names {}.", s.data.size());
  const std::string text = read_text(s.data[0], s.encoding);
  if (s.tokenizer.empty() && !s.model.empty() && fs::exists(fs::path(s.model) / "tokenizer.json")) {
    s.tokenizer = s.model;
  }
  // Ids do not depend on the model, and `tiny` fits any tokenizer.
  if (s.model.empty() || !s.tokenizer.empty()) s.model = "tiny";
  const std::vector<int32_t> ids = tokenizer_of(s).encode(text);
  o.json ? fmt::print("{{\"ids\":[{}]}}\n", fmt::join(ids, ","))
         : fmt::print("{}\n", fmt::join(ids, " "));
  return 0;
}

int rows_command(Options& o) {
  require(o, "data", "rows in JSON, JSONL, CSV or TSV");
  require(o, "out", "the JSONL file to write");
  Settings& s = o.settings;
  check(s);
  const Assembly a = assemble(s, Fetch::tokenizer);
  ResultFile file(o.out, o, a, [](std::string_view line) {
    return line.starts_with(R"({"input_ids":[)") || line.starts_with(R"({"messages":[{"role":")");
  });
  std::vector<std::string> notes;
  const int64_t rows =
      for_each_plain_row(s.data, a.tokenizer, a.reading, notes, [&](const Json& row) {
        file.write(row.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
      });
  file.commit();
  for (const std::string& note : notes) say(note);
  o.json ? print_json({{"rows", rows},
                       {"tokenizer", a.tokenizer.folder()},
                       {"template_date", s.template_date}})
         : fmt::print("Wrote {} rows to {}.\n", rows, o.out.string());
  return 0;
}

int selftest_command(Options& o) {
  Device& device = set_up(o.settings);
  say("Checking " + device.description());
  const SelftestResult result = selftest(
      device, {.filter = o.filter, .progress = [](int done, int total, std::string_view name) {
                 show_status(fmt::format("{}/{}  {}", done, total, name));
               }});
  clear_status();
  if (result.passed == 0 && result.failures.empty())
    refuse("no check has \"{}\" in its name.", o.filter);
  for (const std::string& failure : result.failures) say(failure);
  o.json ? print_json({{"passed", result.passed}, {"failed", result.failures.size()}})
         : fmt::print("{} passed, {} failed\n", result.passed, result.failures.size());
  return result.failures.empty() ? 0 : 1;
}

}  // namespace guardbit::cli
