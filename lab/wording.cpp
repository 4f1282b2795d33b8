#include "lab/wording.h"

#include "engine/text.h"

namespace guardbit::detail {

std::string percent(double share) {
  const double value = 100 * share;
  if (value >= 9.95 && value < 1e6) return fmt::format("{:.0f}%", value);
  if (value >= 1e-3 && value < 9.95) return fmt::format("{:.2g}%", value);
  return value == 0 ? "0%" : magnitude(share, 2);
}

std::string magnitude(double value, int digits) {
  if (!std::isfinite(value)) return std::isnan(value) ? "NaN" : "infinity";
  if (digits < 3) value = std::strtod(fmt::format("{:.{}g}", value, digits).c_str(), nullptr);
  if (value >= 100 && value < 1e6) return fmt::format("{:.0f}", value);
  std::string text = fmt::format("{:.3g}", value);
  const size_t e = text.find('e');
  if (e == std::string::npos) return text;
  return fmt::format("{}e{}", text.substr(0, e), std::stoi(text.substr(e + 1)));
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string paragraph(std::string_view lead, std::string_view text) {
  constexpr size_t width = 100;
  std::string all, line(lead);
  for (const std::string_view word : split(text, ' ')) {
    if (line.size() > lead.size() && line.size() + 1 + word.size() > width) {
      all += line + '\n';
      line.assign(lead.size(), ' ');
    }
    line += fmt::format("{}{}", line.size() > lead.size() ? " " : "", word);
  }
  return all + line + '\n';
}

std::string describe(const NonFinite& bad) {
  const std::string pass = bad.pass == "update" ? "update" : bad.pass + " pass";
  const std::string scale = bad.pass == "backward" && bad.loss_scale != 1
                                ? ", at a loss scale of " + magnitude(bad.loss_scale)
                                : "";
  return "First bad value\n" +
         paragraph("  module  ", bad.module.empty() ? "the model itself" : bad.module) +
         paragraph("  op      ", fmt::format("{}, in the {} of step {}, on rank {}{}", bad.op, pass,
                                             bad.step, bad.rank, scale)) +
         (bad.source.empty() ? "" : "  source  " + bad.source + '\n') +
         paragraph("  format  ", fmt::format("{}={}", bad.role, bad.format)) +
         paragraph("  cause   ", bad.finding);
}

}  // namespace guardbit::detail
