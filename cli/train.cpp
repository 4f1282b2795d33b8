// The commands train and plan.

#include <fmt/ranges.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "engine/text.h"
#include "lab/telemetry.h"

namespace guardbit::cli {
namespace {

volatile std::sig_atomic_t interrupted = 0;

// The first signal asks for a checkpoint. The second has its usual effect.
void catch_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = 1; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

std::string describe(const ParameterGroup& group) {
  return fmt::format("{} parameters {}", amount(double(group.count)), group.description);
}

class Reporter {
 public:
  void start(const Settings& s, const Device& device, const Plan& plan, const Progress& progress) {
    steps_ = *s.steps;
    say(fmt::format("Training {} under {} on {}", s.model, s.precision, device.description()));
    if (s.mesh().ranks() > 1) {
      say(fmt::format("  each of {} ranks, as --fsdp {} --tp {}", s.mesh().ranks(), s.fsdp, s.tp));
    }
    for (const ParameterGroup& group : plan.groups) say("  " + describe(group));
    say(fmt::format("  steps {} to {} of {} rows, learning rate {:g}, about {} of memory",
                    progress.step + 1, steps_, s.batch, *s.lr, byte_size(plan.memory.total())));
    for (const std::string& warning : plan.warnings) say("Note: " + warning);
  }

  void step(const StepRecord& r) {
    // Recent steps count most, so that the slow first one is soon forgotten.
    seconds_ = 0.9 * seconds_ + r.seconds;
    tokens_ = 0.9 * tokens_ + double(r.input_tokens);
    weight_ = 0.9 * weight_ + 1;
    std::string line =
        fmt::format("step {}/{}  loss {:.4f}  {:.0f} tokens/s  {} left", r.step, steps_, r.loss,
                    tokens_ / seconds_, duration(seconds_ / weight_ * double(steps_ - r.step)));
    if (r.update.skipped) line += fmt::format("  skipped at scale {:g}", r.update.loss_scale);
    if (r.eval_loss) line += fmt::format("  held-out loss {:.4f}", *r.eval_loss);
    r.eval_loss || r.step == steps_ ? say(line) : show_status(line);
  }

 private:
  int64_t steps_ = 0;
  double seconds_ = 0, tokens_ = 0, weight_ = 0;
};

void print_summary(const Summary& summary) {
  const Progress& p = summary.progress;
  if (p.first_loss && p.loss)
    fmt::print("loss           {:.4f} -> {:.4f}\n", *p.first_loss, *p.loss);
  if (p.first_eval_loss && p.eval_loss) {
    fmt::print("held-out loss  {:.4f} -> {:.4f}\n", *p.first_eval_loss, *p.eval_loss);
  }
  fmt::print(
      "steps          {}{}\n", p.step,
      p.skipped > 0 ? fmt::format(", of which {} overflowed and were skipped", p.skipped) : "");
  fmt::print("speed          {:.0f} tokens/s in {}\n", summary.tokens_per_second,
             byte_size(double(summary.peak_memory_bytes)));
  fmt::print("fingerprint    {}\n", summary.fingerprint);
  fmt::print("saved          {}\n", summary.exported.string());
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

fs::path unused_run_folder() {
  for (int n = 1;; ++n) {
    if (fs::path path = fmt::format("runs/{}", n); !fs::exists(path)) return path;
  }
}

int train_command(Options& o) {
  if (o.out.empty() && o.resume) refuse("--resume needs the --out of the run to carry on.");
  if (o.out.empty()) o.out = unused_run_folder();
  const Settings asked = settings_of(o);
  const std::optional<Member> member = join_or_launch(o, asked);
  if (!member) return 0;
  if (member->mesh.leads()) show_rows(o, asked, Purpose::training);
  Reporter reporter;
  const auto start = [&](const Settings& settings, const Plan& plan, const Progress& progress) {
    reporter.start(settings, *member->device, plan, progress);
    catch_interrupts();
  };
  const Summary summary = train_observed(o,
                                         {.on_start = start,
                                          .on_step = [&](const StepRecord& r) { reporter.step(r); },
                                          .on_note = say,
                                          .should_stop = [] { return interrupted != 0; }},
                                         *member);
  if (!member->mesh.leads()) return 0;
  if (summary.exported.empty()) {
    fail("stopped after step {}, with a checkpoint. To go on: guardbit train --resume --out {}",
         summary.progress.step, o.out.string());
  }
  o.json ? fmt::print("{}", summary.json()) : print_summary(summary);
  return 0;
}

int plan_command(Options& o) {
  if (o.resume || !o.from.empty())
    refuse("plan describes a new run: give its flags, not --resume or --from.");
  Settings& s = o.settings;
  check(s);
  show_rows(o, s, Purpose::training);
  // Unless --seq-len settles it, the rows decide how long a pass is.
  const bool reads_rows = !s.seq_len && !s.data.empty() && fs::exists(s.data[0]);
  const Assembly assembly =
      assemble(s, reads_rows ? Fetch::tokenizer : Fetch::config, Purpose::training);
  const Recipe recipe(s.precision);
  if (reads_rows) s.seq_len = load_data(assembly, s).train.longest();
  if (!s.micro_batch) s.micro_batch = default_micro_batch(s.device, *s.seq_len);
  const Plan plan = make_plan(assembly, recipe, s, *s.seq_len);
  const bool sizing = o.has("card-memory");
  if (sizing && !(o.card_memory > 0)) {
    refuse("--card-memory is {}. Give a card's memory in GB, such as 80.", o.card_memory);
  }
  const std::optional<MeshShape> mesh =
      sizing ? smallest_mesh(assembly, recipe, s, *s.seq_len, o.card_memory * 1e9) : std::nullopt;

  if (o.json) {
    Json json{{"recipe", recipe.spelled_out()},
              {"bytes_per_rank", int64_t(plan.memory.total())},
              {"traffic_per_rank",
               {{"fsdp", int64_t(plan.fsdp_traffic)}, {"tp", int64_t(plan.tp_traffic)}}},
              {"warnings", plan.warnings}};
    if (sizing)
      json["smallest_mesh"] = mesh ? Json{{"fsdp", mesh->fsdp}, {"tp", mesh->tp}} : Json();
    for (const auto& [name, bytes] : memory_rows(plan.memory))
      json["memory"][name] = int64_t(bytes);
    for (const ParameterGroup& group : plan.groups)
      json["parameters"][group.description] = group.count;
    fmt::print("{}\n", json.dump(2));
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
  if (sizing) {
    fmt::print("\nSmallest mesh for cards of {:g} GB\n  {}\n", o.card_memory,
               mesh ? fmt::format("--fsdp {} --tp {}", mesh->fsdp, mesh->tp)
                    : "None. Try --recompute, or a smaller --micro-batch or --seq-len.");
  }
  if (!plan.warnings.empty()) fmt::print("\nWarnings\n  {}\n", fmt::join(plan.warnings, "\n  "));
  return 0;
}

}  // namespace guardbit::cli
