#include "lab/lessons/lesson.h"

#include <fmt/ranges.h>

#include <cmath>

#include "engine/text.h"

// The lessons are headers, so that all twelve take the time of one to compile.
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

std::span<const Lesson> lessons() {
  using namespace lesson;
  static constexpr Lesson all[] = {
      {"harmonic", "A sum that should grow for ever stops growing", harmonic, harmonic_flags},
      {"loss-scaling", "Small gradients vanish in fp16 unless the loss is scaled", loss_scaling,
       loss_scaling_flags},
      {"bf16-scaler", "Why bf16 needs no loss scale, and what it pays for that", bf16_scaler,
       bf16_scaler_flags},
      {"master-weights", "Small updates are erased unless weights are kept wide", master_weights,
       master_weights_flags},
      {"stochastic-rounding", "Training in bf16 alone, by rounding at random", stochastic_rounding,
       stochastic_rounding_flags},
      {"trainable-half", "One trained module left in fp16 ruins a LoRA run", trainable_half,
       trainable_half_flags},
      {"outliers", "A few large features ruin int8 for all the others", outliers, outliers_flags},
      {"fp8-accumulation", "An fp8 tensor core loses the end of a long sum", fp8_accumulation,
       fp8_accumulation_flags},
      {"upcast", "FSDP on a half checkpoint, with and without fp32 masters", upcast, upcast_flags},
      {"sharded-scaler", "One rank overflows, and the others do not know", sharded_scaler,
       sharded_scaler_flags},
      {"fsdp-tp", "fp16 on a 2x2 mesh, against one rank", fsdp_tp, fsdp_tp_flags},
      {"ring-reduce", "A ring of ranks rounds a gradient at every hop", ring_reduce,
       ring_reduce_flags},
  };
  return all;
}

const Lesson* find_lesson(std::string_view name) {
  std::string plain = lower_case(name);
  std::ranges::replace(plain, '_', '-');
  const auto found = std::ranges::find(lessons(), plain, &Lesson::name);
  return found != lessons().end() ? &*found : nullptr;
}

Board teach(const Lesson& lesson, Board::Flags given, std::function<void(std::string_view)> show) {
  std::vector<std::string> changed;
  for (const auto& [name, usual, limits, help] : lesson.flags) {
    const double value = given.emplace(name, usual).first->second;
    limits.check(name, value);
    if (usual == std::floor(usual) && value != std::floor(value))
      refuse("--{} is {}, and must be a whole number.", name, value);
    if (value != usual) changed.push_back(fmt::format("--{} {}", name, value));
  }
  show(fmt::format("{}: {}\n", lesson.name, lesson.summary));
  Board board(std::move(given), std::move(show));
  if (!changed.empty()) {
    board.paragraph(
        fmt::format("The tables and pictures are measured with {}. The text explains what happens "
                    "with the defaults, so see whether it still holds.",
                    fmt::join(changed, " ")));
  }
  lesson.run(board);
  return board;
}

}  // namespace guardbit
