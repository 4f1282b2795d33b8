#include "lab/lessons/lesson.h"

#include <fmt/format.h>

#include <cmath>

#include "engine/text.h"

// Each lesson is a program of its own. They are compiled here as one, which takes a twelfth of the
// time.
#include "lab/lessons/bf16_scaler.h"
#include "lab/lessons/fp8_accumulation.h"
#include "lab/lessons/fsdp_tp.h"
#include "lab/lessons/harmonic.h"
#include "lab/lessons/loss_scaling.h"
#include "lab/lessons/master_weights.h"
#include "lab/lessons/outliers.h"
#include "lab/lessons/ring_reduce.h"
#include "lab/lessons/sharded_scaler.h"
#include "lab/lessons/stochastic_rounding.h"
#include "lab/lessons/trainable_half.h"
#include "lab/lessons/upcast.h"

namespace guardbit {
namespace {

constexpr size_t line_width = 80, name_width = 30;

size_t width_of(const Board::Column& column) { return std::max<size_t>(column.name.size(), 8) + 2; }

std::string shown(const Board::Column& column, double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return "inf";
  return fmt::format(fmt::runtime(column.format),
                     column.format.ends_with('%') ? 100 * value : value);
}

// With `joint` at each break.
std::string wrap(const std::vector<std::string>& words, std::string_view joint) {
  const size_t indent = joint.size() - joint.find('\n') - 1, room = line_width - joint.find('\n');
  std::string text;
  size_t used = indent / 2;
  for (const std::string& word : words) {
    if (!text.empty()) {
      const bool fits = used + 1 + word.size() <= room;
      text += fits ? " " : joint;
      used = fits ? used + 1 : indent;
    }
    text += word;
    used += word.size();
  }
  return text;
}

}  // namespace

void Board::paragraph(std::string_view text) {
  const std::vector<std::string_view> words = split(text, ' ');
  show_("\n" + wrap({words.begin(), words.end()}, "\n") + "\n");
}

void Board::table(std::string_view corner, std::vector<Column> columns) {
  columns_ = std::move(columns);
  std::string line = fmt::format("{:{}}", corner, name_width);
  for (const Column& column : columns_)
    line += fmt::format("{:>{}}", column.name, width_of(column));
  show_(fmt::format("\n  {}\n  {}\n", line, std::string(line.size(), '-')));
}

void Board::row(std::string_view name, const std::vector<double>& values) {
  std::string line = fmt::format("  {:{}}", name, name_width);
  for (size_t i = 0; i < values.size(); ++i) {
    line += fmt::format("{:>{}}", shown(columns_.at(i), values[i]), width_of(columns_[i]));
    figures_.push_back({std::string(name), columns_[i].name, values[i]});
  }
  show_(line + "\n");
}

void Board::try_next(std::string_view why, std::string_view command) {
  paragraph(fmt::format("Try next: {}", why));
  std::vector<std::string> phrases{"guardbit"};  // A flag stays on the line of its value.
  for (const std::string_view word : split(command, ' ')) {
    word.starts_with("--") ? phrases.emplace_back(word) : phrases.back().append(" ").append(word);
  }
  show_("\n  " + wrap(phrases, " \\\n    ") + "\n");
}

std::span<const Lesson> lessons() {
  using namespace lesson;
  static constexpr Lesson all[] = {
      {"harmonic", "A sum that should grow for ever stops growing", harmonic},
      {"loss-scaling", "Small gradients vanish in fp16 unless the loss is scaled", loss_scaling},
      {"bf16-scaler", "Why bf16 needs no loss scale, and what it pays for that", bf16_scaler},
      {"master-weights", "Small updates are erased unless weights are kept wide", master_weights},
      {"stochastic-rounding", "Training in bf16 alone, by rounding at random", stochastic_rounding},
      {"trainable-half", "One trained module left in fp16 ruins a LoRA run", trainable_half},
      {"outliers", "A few large features ruin int8 for all the others", outliers},
      {"fp8-accumulation", "An fp8 tensor core loses the end of a long sum", fp8_accumulation},
      {"upcast", "FSDP on a half checkpoint, with and without fp32 masters", upcast},
      {"sharded-scaler", "One rank overflows, and the others do not know", sharded_scaler},
      {"fsdp-tp", "fp16 on a 2x2 mesh, against one rank", fsdp_tp},
      {"ring-reduce", "A ring of ranks rounds a gradient at every hop", ring_reduce},
  };
  return all;
}

}  // namespace guardbit
