// The commands train and plan.

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "engine/text.h"
#include "lab/telemetry/telemetry.h"
#include "train/warnings.h"

namespace guardbit::cli {
namespace {

std::string describe(const ParameterGroup& group) {
  return fmt::format("{} parameters {}", amount(double(group.count)), group.description);
}

class Reporter {
 public:
  void start(const Settings& s, const Device& device, const Plan& plan, const Progress& progress) {
    steps_ = *s.steps;
    unit_ = s.data.empty() ? "items" : "tokens";
    say(fmt::format("Training {} under {} on {}", s.model, s.precision, device.description()));
    if (s.mesh().ranks() > 1) {
      say(fmt::format("  each of {} ranks, as --fsdp {} --tp {}", s.mesh().ranks(), s.fsdp, s.tp));
    }
    for (const ParameterGroup& group : plan.groups) say("  " + describe(group));
    if (s.optimizer != "adamw") say("  with the optimizer " + s.optimizer);
    say(fmt::format("  steps {} to {} of {} rows, peak learning rate {:g}, about {} of memory{}",
                    progress.step + 1, steps_, s.batch, *s.lr, byte_size(plan.memory.total()),
                    s.data.empty() ? " and the activations" : ""));
    for (const std::string& warning : plan.warnings) say("Note: " + warning);
  }

  void step(const StepRecord& r) {
    // Recent steps count most, so that the slow first one is soon forgotten.
    seconds_ = 0.9 * seconds_ + r.seconds;
    tokens_ = 0.9 * tokens_ + double(r.input_tokens);
    weight_ = 0.9 * weight_ + 1;
    std::string line = fmt::format("step {}/{}  loss {:.4f}  {:.0f} {}/s  {} left", r.step, steps_,
                                   r.loss, tokens_ / seconds_, unit_,
                                   duration(seconds_ / weight_ * double(steps_ - r.step)));
    if (r.update.skipped) line += fmt::format("  skipped at scale {:g}", r.update.loss_scale);
    if (r.eval_loss) line += fmt::format("  held-out loss {:.4f}", *r.eval_loss);
    r.eval_loss || r.step == steps_ ? say(line) : show_status(line);
  }

 private:
  int64_t steps_ = 0;
  std::string_view unit_;
  double seconds_ = 0, tokens_ = 0, weight_ = 0;
};

void print_summary(const Summary& summary) {
  const Progress& p = summary.progress;
  if (p.first_loss && p.loss)
    fmt::print("loss           {:.4f} -> {:.4f}\n", *p.first_loss, *p.loss);
  if (p.eval_loss) {
    const bool has_two = p.first_eval_step < p.step;
    fmt::print(
        "held-out loss  {}{:.4f}{}\n", has_two ? fmt::format("{:.4f} -> ", *p.first_eval_loss) : "",
        *p.eval_loss,
        has_two && p.first_eval_step > 0 ? fmt::format(", from step {}", p.first_eval_step) : "");
  }
  if (p.best) {
    fmt::print("best           {:.4f} in {}\n", p.best->eval_loss,
               checkpoint_path(summary.folder, p.best->step).string());
  }
  if (summary.held_out_in_training > 0) {
    fmt::print("also trained   {} of the held-out rows\n", summary.held_out_in_training);
  }
  fmt::print(
      "steps          {}{}\n", p.step,
      p.skipped > 0 ? fmt::format(", of which {} overflowed and were skipped", p.skipped) : "");
  fmt::print("speed          {:.0f} tokens/s in {}\n", summary.tokens_per_second,
             byte_size(double(summary.peak_memory_bytes)));
  fmt::print("fingerprint    {}\n", summary.fingerprint);
  if (!summary.exported.empty()) fmt::print("saved          {}\n", summary.exported.string());
  if (summary.cut_rows + summary.dropped_rows > 0) {
    fmt::print("rows           {} cut, {} dropped\n", summary.cut_rows, summary.dropped_rows);
  }
  if (!summary.held_out.empty()) fmt::print("held-out rows  {}\n", summary.held_out.string());
  fmt::print("report         {}\n", (summary.folder / "report.html").string());
}

std::vector<std::pair<std::string, double>> memory_rows(const MemoryPlan& m) {
  return {{"frozen", m.frozen},
          {"weights", m.weights},
          {"working_copies", m.working_copies},
          {"gradients", m.gradients},
          {"moments", m.moments},
          {"activations", m.activations},
          {"temporaries", m.temporaries},
          {"collectives", m.collectives},
          {"overhead", m.overhead}};
}

}  // namespace

int train_command(Options& o) {
  if (o.out.empty() && o.resume) refuse("--resume needs the --out of the run to carry on.");
  if (o.resume && o.no_weights)
    refuse("--no-weights would remove the checkpoints of the run that --resume carries on.");
  const Settings asked = settings_of(o);
  const std::optional<Worker> worker = join_or_launch(o, asked);
  if (!worker) return 0;
  const DefaultFolder folder(o.out, *worker);
  if (worker->mesh.leads()) show_rows(o, asked, Purpose::training);
  Reporter reporter;
  Stopping stopping;
  const auto start = [&](const Settings& settings, const Plan& plan, const Progress& progress) {
    stopping.listen();
    reporter.start(settings, *worker->device, plan, progress);
  };
  const Summary summary = train_observed(o,
                                         {.on_start = start,
                                          .on_step = [&](const StepRecord& r) { reporter.step(r); },
                                          .on_note = say,
                                          .should_stop = [&] { return stopping.is_asked(); }},
                                         *worker);
  if (!gives_result(*worker)) return 0;
  if (!summary.is_finished) {
    fail("stopped after step {}, with a checkpoint. To go on: {}", summary.progress.step,
         how_to_resume(o, "train"));
  }
  o.json ? print_result(summary.json()) : print_summary(summary);
  return 0;
}

int plan_command(Options& o) {
  if (o.resume || !o.from.empty())
    refuse("plan describes a new run: give its flags, not --resume or --from.");
  o.out.clear();
  Settings s = settings_of(o);
  show_rows(o, s, Purpose::training);
  // Unless --seq-len settles it, the rows decide how long a pass is.
  const bool reads_rows = !s.seq_len && !s.data.empty() && fs::exists(s.data[0]);
  const Assembly assembly =
      assemble(s, reads_rows ? Fetch::tokenizer : Fetch::config, Purpose::training);
  const Recipe recipe(s.precision);
  if (reads_rows) s.seq_len = load_data(assembly, s).train.longest();
  choose_defaults(s, assembly, *s.seq_len);
  const Workload workload = workload_of(assembly, s, *s.seq_len);
  require_obeyed(s, o.given, *workload.model);
  const Plan plan = make_plan(workload, recipe, s);
  require_scaled_state_in_use(workload, recipe, s);
  const std::optional<MeshShape> mesh =
      o.card_memory ? smallest_mesh(workload, recipe, s, *o.card_memory * 1e9) : std::nullopt;

  if (o.json) {
    Json json{{"recipe", recipe.spelled_out()},
              {"bytes_per_rank", int64_t(plan.memory.total())},
              {"traffic_per_rank",
               {{"fsdp", int64_t(plan.fsdp_traffic)}, {"tp", int64_t(plan.tp_traffic)}}},
              {"warnings", plan.warnings}};
    if (o.card_memory)
      json["smallest_mesh"] = mesh ? Json{{"fsdp", mesh->fsdp}, {"tp", mesh->tp}} : Json();
    for (const auto& [name, bytes] : memory_rows(plan.memory))
      json["memory"][name] = int64_t(bytes);
    for (const ParameterGroup& group : plan.groups)
      json["parameters"][group.description] = group.count;
    print_result(json.dump(2) + "\n");
    return 0;
  }
  fmt::print("Recipe\n  {}\n\nParameters\n", recipe.spelled_out());
  for (const ParameterGroup& group : plan.groups) fmt::print("  {}\n", describe(group));
  fmt::print("\nMemory{} for micro-batches of {} x {} tokens\n",
             s.mesh().ranks() > 1 ? " on each rank" : "", std::min(s.batch, *s.micro_batch),
             *s.seq_len);
  for (const auto& [name, bytes] : memory_rows(plan.memory)) {
    if (bytes > 0) fmt::print("  {:16}{:>10}\n", name, byte_size(bytes));
  }
  fmt::print("  {:16}{:>10}\n", "total", byte_size(plan.memory.total()));
  if (s.mesh().ranks() > 1) fmt::print("\nReceived by each rank in a step\n");
  if (s.fsdp > 1) fmt::print("  {:16}{:>10}\n", "fsdp", byte_size(plan.fsdp_traffic));
  if (s.tp > 1) fmt::print("  {:16}{:>10}\n", "tp", byte_size(plan.tp_traffic));
  if (o.card_memory) {
    fmt::print("\nSmallest mesh for GPUs of {:g} GB\n  {}\n", *o.card_memory,
               mesh ? fmt::format("--fsdp {} --tp {}", mesh->fsdp, mesh->tp)
                    : "None. Try --recompute, or a smaller --micro-batch or --seq-len.");
  }
  if (!plan.warnings.empty()) fmt::print("\nWarnings\n  {}\n", fmt::join(plan.warnings, "\n  "));
  return 0;
}

}  // namespace guardbit::cli
