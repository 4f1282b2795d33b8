// A diagnosis, for a terminal.

#include <algorithm>

#include "engine/text.h"
#include "lab/diagnose/diagnose.h"
#include "lab/wording.h"

namespace guardbit {
namespace {

using namespace detail;

constexpr size_t sites_shown = 6, ops_shown = 5;

std::string error_text(double error) {
  return std::isnan(error) ? "-" : std::isinf(error) ? "overflow" : percent(error);
}

std::string measures(const Diagnosis& d) {
  std::string text;
  const auto row = [&](std::string_view name, std::string_view own, std::string_view fixed,
                       std::string_view limit) {
    std::string line = fmt::format("  {:20}{:>10}", name, own);
    if (d.cure) line += fmt::format("{:>10}", fixed);
    line += fmt::format("{:>10}", limit);
    text += line.erase(line.find_last_not_of(' ') + 1) + '\n';
  };
  const Cure cure = d.cure.value_or(Cure{});
  row("", "recipe", "fix", "limit");
  row(fmt::format("{} error", d.judged()), error_text(d.gradient_error),
      percent(cure.gradient_error), percent(d.tolerance));
  if (d.batch_errors.size() > 1) {
    const auto [least, most] = std::ranges::minmax(d.batch_errors);
    const auto [fix_least, fix_most] =
        std::ranges::minmax(d.cure ? cure.batch_errors : d.batch_errors);
    const std::string batches = fmt::format("of {} batches", d.batch_errors.size());
    row("  least " + batches, error_text(least), percent(fix_least), "");
    row("  most " + batches, error_text(most), percent(fix_most), percent(d.tolerance));
  }
  if (d.luck) row("  rounding luck", percent(*d.luck * d.gradient_error), "", "");
  if (d.bias && d.noise) {
    row("  bias", error_text(*d.bias), "", "");
    row("  noise", error_text(*d.noise), "", "");
  }
  if (d.flipped) row("choices flipped", percent(*d.flipped), "", "");
  if (d.judges_output) return text;
  if (std::isfinite(d.gradient_error)) {
    row("  from the reduction", error_text(d.reduction_error), "", "");
    row("  in a median tensor", error_text(d.typical_error), percent(cure.typical_error),
        percent(d.typical_tolerance));
  }
  row("update error", error_text(d.update.error), percent(cure.update_error),
      percent(d.update.tolerance));
  row("  updates erased", error_text(d.update.erased), "", "");
  if (d.loss_scale != 1 || cure.loss_scale != 1) {
    row("loss scale", magnitude(d.loss_scale), magnitude(cure.loss_scale), "");
  }
  return text;
}

std::string site_list(const Diagnosis& d) {
  std::string text = "Where accuracy is lost\n";
  for (size_t i = 0; i < std::min(d.sites.size(), sites_shown); ++i) {
    const Site& site = d.sites[i];
    text += fmt::format("  {}. {}\n", i + 1,
                        site.module.empty() ? "the role " + site.role
                                            : fmt::format("{} ({})", site.module, site.role));
    text += paragraph("     ", site.finding);
  }
  if (d.sites.size() <= sites_shown) return text;
  return text + fmt::format("  and {} more, which --json lists\n", d.sites.size() - sites_shown);
}

std::string role_list(const Diagnosis& d) {
  std::string text = fmt::format("{:32}{:>16}{:>10}\n", "With one role wider",
                                 fmt::format("{} error", d.judged()), "memory");
  for (const RoleCost& role : d.roles) {
    text += fmt::format("  {:30}{:>16}{:>10}\n", role.overrides, error_text(role.gradient_error),
                        byte_size(double(role.bytes)));
  }
  return text;
}

// A row for each part of a block, with a bar for each layer.
std::string skyline(const Diagnosis& d) {
  constexpr std::array bars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr int most_columns = 64;
  int layers = 0;
  for (const OpError& e : d.map) layers = std::max(layers, e.layer + 1);
  const int group = (layers + most_columns - 1) / most_columns;
  std::vector<std::pair<std::string, std::vector<double>>> parts;
  double top = 0;
  for (const OpError& e : d.map) {
    if (e.layer < 0) continue;
    const std::string name = e.column.substr(0, e.column.find('.'));
    auto part =
        std::find_if(parts.begin(), parts.end(), [&](const auto& p) { return p.first == name; });
    if (part == parts.end())
      part = parts.emplace(part, name, std::vector<double>((layers - 1) / group + 1, -1));
    double& cell = part->second[e.layer / group];
    cell = std::max(cell, e.added);
    if (std::isfinite(e.added)) top = std::max(top, e.added);
  }
  if (top == 0 || layers < 2) return {};
  // So that a model with nothing wrong looks flat.
  top = std::max(top, d.tolerance / 3);

  const int width = layers <= 12 ? 3 : layers <= 32 ? 2 : 1;
  std::string axis;
  for (int column = 0; column * group < layers; column += width == 3 ? 1 : 10 / width) {
    axis.resize(column * width, ' ');
    axis += std::to_string(column * group);
  }
  std::string text =
      fmt::format("The most error that one op adds (█ is {}{})\n  {:26}{}\n", percent(top),
                  d.first_nonfinite ? "; ! is the overflow" : "", "layer", axis);
  for (const auto& [name, errors] : parts) {
    std::string line = fmt::format("  {:26}", name);
    for (const double error : errors) {
      if (error < 0) break;
      const char* bar = std::isinf(error) ? "!" : bars[std::lround(7.499 * error / top)];
      line += fmt::format("{}{}{}", bar, width > 1 ? bar : "", width > 2 ? " " : "");
    }
    text += line.erase(line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

std::string worst_ops(const Diagnosis& d) {
  std::vector<OpError> ops = d.map;
  std::stable_sort(ops.begin(), ops.end(),
                   [](const OpError& a, const OpError& b) { return a.added > b.added; });
  ops.resize(std::min(ops.size(), ops_shown));
  if (ops.empty() || ops[0].added == 0) return {};
  size_t width = 24;
  for (const OpError& e : ops) width = std::max(width, e.module.size() + 2);
  std::string text = fmt::format("{:{}}{:>10}{:>10}\n", "The ops that add the most", width + 24,
                                 "adds", "inherits");
  for (const OpError& e : ops) {
    text += fmt::format("  {:{}}{:14}{:8}{:>10}{:>10}\n", e.module, width, e.op, e.pass,
                        error_text(e.added), error_text(e.inherited));
  }
  return text;
}

std::string eager_answers(const Diagnosis& d) {
  std::string text =
      fmt::format("In eager PyTorch, which rounds these to {}\n", d.pytorch[0].format);
  for (const EagerCheck& check : d.pytorch) {
    const std::string_view verdict =
        check.verdict == "overflows" ? "overflow" : std::string_view(check.verdict);
    text += paragraph(fmt::format("  {:8}{:12}", check.role, verdict), check.finding);
  }
  std::string list;
  for (const std::string& item : d.not_modelled) list += (list.empty() ? "" : "; ") + item;
  return text + paragraph("  not modelled        ", list + ".");
}

std::string prescription(const Diagnosis& d) {
  const Cure& cure = *d.cure;
  const auto more = double(cure.bytes_after - cure.bytes_before);
  std::string cost = more == 0
                         ? "It costs no memory"
                         : fmt::format("It {} {} of memory ({} of {})",
                                       more > 0 ? "costs" : "saves", byte_size(std::abs(more)),
                                       percent(std::abs(more) / double(cure.bytes_before)),
                                       byte_size(double(cure.bytes_before)));
  if (!cure.counts_activations) cost += ", activations apart";
  if (cure.parameter_share > 0 && cure.parameter_share < 1) {
    cost += fmt::format(", and touches modules with {} of the parameters",
                        percent(cure.parameter_share));
  }
  cost += cure.minimal ? "." : ". The search ended early, so a smaller fix may exist.";
  if (d.retraining) {
    const Retraining& r = *d.retraining;
    cost += fmt::format(
        " Trained with it from step {}, the run gets past step {}, to a loss of {:.4g} at step {}.",
        r.from_step + 1, r.failing_step, r.fix_losses.back(),
        r.from_step + std::ssize(r.fix_losses));
  }
  const std::string how =
      cure.confirmed_on > 0
          ? fmt::format(
                "confirmed on {} that did not choose it",
                cure.confirmed_on == 1 ? "a batch" : fmt::format("{} batches", cure.confirmed_on))
          : "unconfirmed on any other batch";
  return fmt::format("The fix, {}\n  --precision {}\n", how, shell_word(*d.fix)) +
         paragraph("  ", cost);
}

}  // namespace

std::string Diagnosis::text() const {
  std::string heading =
      fmt::format("  model   {}\n  recipe  {}\n  batch   step {}: {}\n", model, recipe, step,
                  rows == tokens ? counted(rows, "example")
                                 : counted(rows, "row") + ", " + counted(tokens, "token"));
  if (std::isfinite(reference_loss)) {
    const std::string own = std::isfinite(loss) ? fmt::format("{:.4f}, against ", loss) : "";
    heading += fmt::format("  loss    {}{:.4f} under {}\n", own, reference_loss, reference);
  }
  std::string all = paragraph("", finding);
  // The ops of one step say nothing of a fault in the optimizer.
  const bool shows_ops = figure != "updates" && figure != "retraining";
  // The fix comes last, where the terminal leaves it.
  for (const std::string& part :
       {heading, std::isnan(update.error) && !judges_output ? "" : measures(*this),
        first_nonfinite ? describe(*first_nonfinite) : "", sites.empty() ? "" : site_list(*this),
        roles.empty() ? "" : role_list(*this), shows_ops ? skyline(*this) : "",
        shows_ops && !first_nonfinite ? worst_ops(*this) : "",
        pytorch.empty() ? "" : eager_answers(*this), cure ? prescription(*this) : ""}) {
    if (!part.empty()) all += '\n' + part;
  }
  for (const std::string& note : notes) all += '\n' + paragraph("", note);
  return all;
}

}  // namespace guardbit
