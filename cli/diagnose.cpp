// The command diagnose.

#include "lab/diagnose.h"

#include "cli/console.h"
#include "cli/options.h"
#include "lab/report.h"

namespace guardbit::cli {

int diagnose_command(Options& o) {
  if (!o.out.empty() && fs::exists(o.out / "run.json")) {
    refuse("--out {0} holds a run. To examine it, give --from {0}, and another --out or none.",
           o.out.string());
  }
  if (!o.out.empty() && fs::exists(o.out / "compare.json")) {
    refuse("--out {} holds a comparison and its report. Choose another.", o.out.string());
  }
  if (std::error_code error; !o.out.empty() && !fs::create_directories(o.out, error) && error) {
    refuse("cannot make the folder {}: {}. Choose another --out.", o.out.string(), error.message());
  }
  DiagnoseRequest request{.run = o, .on_progress = show_status};
  if (o.has("reference")) request.reference = o.reference;
  if (o.has("tolerance")) request.tolerance = o.tolerance;
  if (o.show != 0) show_rows(o, settings_of(request), Purpose::training);
  const Diagnosis diagnosis = diagnose(request);
  clear_status();
  fmt::print("{}", o.json ? diagnosis.json() : diagnosis.text());
  if (o.out.empty()) return 0;
  write_file(o.out / "diagnosis.json", diagnosis.json());
  write_diagnose_report(o.out / "report.html", diagnosis.json());
  say(fmt::format("The report is {}", (o.out / "report.html").string()));
  return 0;
}

}  // namespace guardbit::cli
