// The command diagnose.

#include "lab/diagnose/diagnose.h"

#include "cli/console.h"
#include "cli/options.h"
#include "lab/report/report.h"

namespace guardbit::cli {

int diagnose_command(Options& o) {
  if (run_folder.describes(o.out)) {
    refuse("--out {0} holds a run. To examine it, give --from {0}, and another --out or none.",
           o.out.string());
  }
  std::optional<LockedFolder> folder;
  Stopping stopping;
  const auto open_folder = [&](const std::vector<fs::path>& inputs) {
    stopping.listen();
    if (o.out.empty()) return;
    folder.emplace(o.out, diagnosis_folder);
    check_output(o.out, diagnosis_folder, {inputs, o.overwrite});
    constexpr double usual_bytes = 1e6;
    require_room(o.out, usual_bytes);
  };
  DiagnoseRequest request{.run = o,
                          .tolerance = o.tolerance,
                          .batches = o.batches,
                          .should_stop = [&] { return stopping.is_asked(); },
                          .on_progress = show_status,
                          .on_start = open_folder,
                          .external = host() != nullptr ? host()->external : nullptr};
  if (o.has("reference")) request.reference = o.reference;
  if (o.show != 0) show_rows(o, settings_of(request), Purpose::training);
  const Diagnosis diagnosis = diagnose(request);
  clear_status();
  if (folder) {
    write_file(o.out / "diagnosis.json", diagnosis.json());
    write_diagnose_report(o.out / "report.html", diagnosis.json());
  }
  print_result(o.json ? diagnosis.json() : diagnosis.text());
  if (folder) say(fmt::format("The report is {}", (o.out / "report.html").string()));
  if (diagnosis.is_stopped) {
    flush_results();
    fail("stopped early, with what had been found so far.");
  }
  return 0;
}

}  // namespace guardbit::cli
