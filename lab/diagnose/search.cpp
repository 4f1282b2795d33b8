#include "lab/diagnose/search.h"

#include <algorithm>
#include <numeric>

#include "train/warnings.h"

namespace guardbit::detail {
namespace {

using Entries = std::vector<std::string>;

// With more sites than this, one kind of widening is chosen for them all.
constexpr size_t few_sites = 4;
// The share of the squared error that makes a role its cause.
constexpr double half = 0.5;

Suspects joined(Suspects first, const Suspects& more, size_t count) {
  first.insert(first.end(), more.begin(), more.begin() + std::ptrdiff_t(count));
  return first;
}

class Search {
 public:
  Search(Trials& trials, Judge& judge, const std::string& recipe, const Examination& seen)
      : trials_(trials),
        judge_(judge),
        recipe_(recipe),
        seen_(seen),
        model_(trials.subject.model),
        sites_(sites_of(trials.subject)) {}

  std::optional<Fix> run() try {
    while (find_sites()) {
      trials_.subject.purpose = "confirming the fix";
      if (judge_.confirms(text(chosen_))) return result(cured_elsewhere());
      if (!trials_.can_afford_more() || !judge_.learn_from(text(chosen_))) break;
    }
    return widen_everywhere();
  } catch (const Stopped&) {
    if (!last_passed_) throw;
    return Fix{.suspects = *last_passed_, .minimal = false, .is_stopped = true};
  }

 private:
  // Returns false if no few sites are to blame.
  bool find_sites() {
    chosen_.clear();
    kind_.clear();
    narrowed_ = false;
    trials_.subject.purpose = "looking for the cause";
    make_finite();
    if (chosen_.empty()) stop_magnifying();
    has_causes_ = trials_.subject.is_external && std::ranges::any_of(chosen_, &Suspect::site) &&
                  (chosen_[0].overflow || judge_.gains(recipe_, text(chosen_), 0.99));
    if (!passes(chosen_) && !bisect()) return false;
    trials_.subject.purpose = "making the fix smaller";
    drop_the_needless();
    if (!each_site_counts()) return false;
    const Suspects whole_sites = chosen_;
    if (chosen_.size() <= few_sites) {
      refine_each();
    } else if (kind_.empty()) {
      refine_together();
    }
    // A smaller widening may pass by a hair, and leave most of the site's error in place.
    if (!each_site_counts()) chosen_ = whole_sites;
    return true;
  }

  // Widening any module lowers an error that is spread evenly, and may get it under the tolerance.
  // A site is blamed only if it has eight times an even share of the squared error, or two thirds
  // of it.
  bool each_site_counts() {
    // Once the causes are known, a few more sites are a better cure than all of PyTorch's model.
    if (has_causes_) return true;
    const double share = std::min(2.0 / 3, 8 / double(sites_.size()));
    std::vector<size_t> weakest_first(chosen_.size());
    std::iota(weakest_first.begin(), weakest_first.end(), 0);
    std::stable_sort(weakest_first.begin(), weakest_first.end(),
                     [&](size_t a, size_t b) { return chosen_[a].error < chosen_[b].error; });
    for (const size_t i : weakest_first) {
      if (chosen_[i].overflow || chosen_[i].role() == "scale") continue;
      const double needed = chosen_[i].site != nullptr ? share : half;
      if (!judge_.gains(text(without(i)), text(chosen_), needed)) return false;
      if (!trials_.can_afford_more()) break;
    }
    return true;
  }

  // The place of the first overflow leads the sites, even if widening another module cures it.
  Suspects cured_elsewhere() const {
    if (!trials_.subject.is_external || !first_overflow_) return {};
    const auto holds_it = [&](const Suspect& s) {
      return s.site != nullptr && is_within(first_overflow_->site->path, s.site->path);
    };
    return std::ranges::any_of(chosen_, holds_it) ? Suspects{} : Suspects{*first_overflow_};
  }

  // A role's error is measured by leaving its entry out of the fix.
  Fix result(Suspects covered = {}) {
    const double left = trials_.run(text(chosen_)).error;
    for (size_t i = 0; i < chosen_.size(); ++i) {
      if (chosen_[i].site != nullptr || chosen_[i].overflow || chosen_[i].role() == "scale")
        continue;
      // What the magnifiers cause is theirs, and not the role's.
      const size_t cured = !covered.empty() && covered[0].error_before ? covered.size() : 0;
      const double error = trials_.run(text(joined(without(i), covered, cured))).error;
      chosen_[i].error = std::sqrt(std::max(0.0, error * error - left * left));
    }
    std::stable_sort(chosen_.begin(), chosen_.end(),
                     [](const Suspect& a, const Suspect& b) { return a.error > b.error; });
    return {chosen_, minimal_, std::move(covered)};
  }

  Suspects without(size_t i) const {
    Suspects fewer = chosen_;
    fewer.erase(fewer.begin() + std::ptrdiff_t(i));
    return fewer;
  }

  std::string text(const Suspects& suspects) const {
    return with_remedies(recipe_, {suspects.begin(), suspects.end()});
  }
  const Outcome& outcome(const Suspects& suspects) { return judge_.outcome(text(suspects)); }
  double excess(const Suspects& suspects) { return judge_.excess(text(suspects)); }
  bool passes(const Suspects& suspects) {
    const std::string recipe = text(suspects);
    // A fix for the whole model has few rivals, so each is confirmed at once.
    const bool passed =
        !spread_over_ ? judge_.excess(recipe) <= 1
                      : judge_.confirms(recipe) && (judge_.excess(*spread_over_) <= 1 ||
                                                    judge_.gains(*spread_over_, recipe, half));
    if (passed) last_passed_ = suspects;
    return passed;
  }

  // Whether there is budget for a trial that could only shorten a working fix. If not, the fix is
  // marked as perhaps not minimal.
  bool can_go_on() { return minimal_ = minimal_ && trials_.can_afford_more(); }

  bool is_chosen(const Suspect& s) const {
    return std::any_of(chosen_.begin(), chosen_.end(), [&](const Suspect& other) {
      return other.site == s.site && (s.site != nullptr || other.role() == s.role());
    });
  }

  // Widens the site of each overflow in turn. A pass ends at its first overflow, so each pass finds
  // only one.
  void make_finite() {
    for (bool scale_tried = false; !passes(chosen_);) {
      const std::optional<NonFinite> bad = judge_.overflow(text(chosen_));
      if ((!bad || bad->pass != "forward") && !std::exchange(scale_tried, true)) {
        try_scales();
        continue;
      }
      if (!bad) return;
      std::optional<Suspect> next = overflowing(*bad, sites_for_overflow(), recipe_);
      if (!next || is_chosen(*next) || 2 * chosen_.size() > sites_.size()) return;
      next->error = INFINITY;
      next->overflow = bad;
      chosen_.push_back(*next);
      if (!first_overflow_ && next->site != nullptr) first_overflow_ = next;
    }
  }

  // A pass of a PyTorch model is slow, and its cure should be small. So the search starts at the
  // innermost module, and goes outward if that was not enough.
  std::vector<const Node*> sites_for_overflow() const {
    if (!trials_.subject.is_external) return sites_;
    std::vector<const Node*> modules = model_.all();
    std::erase_if(modules, [&](const Node* module) {
      const auto covers = [&](const Suspect& s) {
        return s.site != nullptr && is_within(module->path, s.site->path);
      };
      return module == &model_ || std::ranges::any_of(chosen_, covers);
    });
    return {modules.rbegin(), modules.rend()};
  }

  // A PyTorch user who runs fp16 may have a card with no bf16.
  std::vector<Entries> ways_to_widen(const Node& module) const {
    std::vector<Entries> ways = partial_widenings(module, recipe_);
    if (trials_.subject.is_external && has_short_range(Recipe(recipe_).at(module.path).compute))
      std::erase_if(ways, [](const Entries& way) { return way[0].ends_with("=bf16"); });
    return ways;
  }

  // One site that magnifies an error can hide those after it, so they are widened one at a time.
  void stop_magnifying() {
    Suspects found = magnifying(seen_, trials_.subject, recipe_);
    while (!found.empty()) {
      chosen_.push_back(found[0]);
      if (passes(chosen_) || chosen_.size() == few_sites) break;
      found = magnifying(trials_.examine(text(chosen_)), trials_.subject, recipe_);
      std::erase_if(found, [&](const Suspect& s) { return is_chosen(s); });
    }
    magnifiers_ = chosen_;
  }

  // A loss scale costs nothing, so it is tried before any module.
  void try_scales() {
    if (trials_.subject.largest_gradient == 0) return;
    const Recipe recipe(recipe_);
    double limit = INFINITY;
    for (const Node* module : model_.all()) {
      const Formats f = recipe.at(module->path, module->reach);
      for (const Format& format : gradient_formats(f)) {
        if (has_short_range(format)) limit = std::min(limit, largest_finite(format));
      }
    }
    const Outcome before = outcome(chosen_);
    const bool dynamic = recipe.loss_scaling().dynamic;
    if (std::isinf(limit) && (dynamic || !before.first_nonfinite)) return;
    Entries entries;
    if (!dynamic) entries.emplace_back("scale=dynamic");
    // A dynamic scale takes thousands of steps to grow. This one leaves a factor of 16 to spare.
    const double high = std::ldexp(1.0, std::ilogb(limit / trials_.subject.largest_gradient) - 4);
    if (std::isfinite(limit) && high > std::max(65536.0, before.loss_scale)) {
      entries.push_back(fmt::format("scale={:.0f}", high));
    }
    std::optional<Suspect> best;
    double least = std::max(1.0, excess(chosen_) / 2);
    for (const std::string& entry : entries) {
      Suspect suspect = role_wide({entry}, before.error);
      suspect.overflow = before.first_nonfinite;
      const double left = excess(joined(chosen_, {suspect}, 1));
      if (left < least) best = suspect;
      least = std::min(least, left);
      if (left <= 1) break;
    }
    if (best) chosen_.push_back(*best);
  }

  // Every site and role that is not yet chosen, with the most harmful first.
  Suspects ranked() {
    std::optional<Examination> again;
    if (!chosen_.empty() && !outcome(chosen_).first_nonfinite)
      again.emplace(trials_.examine(text(chosen_)));
    const Examination& seen = again ? *again : seen_;
    map_ = seen.map;
    Suspects all = by_harm(seen, trials_.subject, recipe_);
    std::erase_if(all, [&](const Suspect& s) { return is_chosen(s); });
    if (!all.empty() && all[0].site != nullptr) likeliest_ = {all[0]};
    return all;
  }

  // Where many sites will be needed, it pays to find first which role is at fault in them: the one
  // that cures the whole model with room to spare.
  void narrow_down(Suspects& order) {
    for (const Entries& way : ways_to_widen(model_)) {
      if (!(excess(joined(chosen_, {role_wide(way, 0)}, 1)) <= 0.5)) continue;
      kind_ = way;
      for (Suspect& s : order) {
        s.entries = s.site != nullptr ? part_of(*s.site, recipe_, way) : Entries();
      }
      std::erase_if(order, [](const Suspect& s) { return s.entries.empty(); });
      return;
    }
  }

  // Bisects for the fewest top-ranked sites that cure the error. The last of them must be needed,
  // so it is kept, and the search goes on among the rest. False if half of all sites are not
  // enough.
  bool bisect() {
    Suspects order = ranked();
    const auto passes_with = [&](size_t count) { return passes(joined(chosen_, order, count)); };
    size_t enough = 0, too_few = 0;
    do {
      if (enough == 2 && !std::exchange(narrowed_, true)) {
        narrow_down(order);
        enough = 0;
      }
      const size_t most = std::min(order.size(), std::max(few_sites, order.size() / 2));
      if (enough >= most) return false;
      too_few = enough;
      enough = std::min(most, narrowed_ ? std::max(2 * few_sites, 4 * enough) : enough + 1);
    } while (!passes_with(enough));

    while (enough > 0 && can_go_on()) {
      while (enough > too_few + 1 && can_go_on()) {
        const size_t middle = (too_few + enough) / 2;
        (passes_with(middle) ? enough : too_few) = middle;
      }
      chosen_.push_back(order[--enough]);
      too_few = 0;
      if (enough > 0 && can_go_on() && passes_with(0)) enough = 0;
    }
    chosen_ = joined(chosen_, order, enough);
    return true;
  }

  void drop_the_needless() {
    for (size_t i = chosen_.size(); i-- > 0 && chosen_.size() > 1 && can_go_on();) {
      if (passes(without(i))) chosen_ = without(i);
    }
  }

  // Takes the first that passes, of those with the fewest entries and then the least memory.
  bool take_cheapest(const std::vector<Suspects>& options) {
    std::vector<std::tuple<size_t, double, size_t>> order;
    for (const Suspects& option : options) {
      size_t entries = 0;
      for (const Suspect& suspect : option) entries += suspect.entries.size();
      order.emplace_back(entries, trials_.subject.bytes(text(option)), order.size());
    }
    std::sort(order.begin(), order.end());
    return std::any_of(order.begin(), order.end(), [&](const auto& next) {
      const Suspects& option = options[std::get<2>(next)];
      if (!passes(option)) return false;
      chosen_ = option;
      return true;
    });
  }

  void refine_each() {
    for (size_t i = 0; i < chosen_.size(); ++i) {
      if (chosen_[i].site == nullptr) continue;
      while (deepen(i)) continue;
      std::vector<Suspects> options;
      for (Entries& way : ways_to_widen(*chosen_[i].module)) {
        options.emplace_back(chosen_)[i].entries = std::move(way);
      }
      options.push_back(chosen_);
      take_cheapest(options);
    }
  }

  // Moves a suspect's entries to one child of the module that they name, if that cures it too.
  bool deepen(size_t i) {
    const std::optional<NonFinite>& overflow = chosen_[i].overflow;
    std::vector<const Node*> parts;
    for (const Node& child : chosen_[i].module->children) {
      // In PyTorch a sum is as wide as its widest term, so any child may cure a module's own op.
      const bool may_cure =
          trials_.subject.is_external && overflow && overflow->module == chosen_[i].module->path;
      if (!overflow || may_cure || is_within(overflow->module, child.path)) parts.push_back(&child);
    }
    std::stable_sort(parts.begin(), parts.end(), [&](const Node* a, const Node* b) {
      return harm_in(map_, a->path) > harm_in(map_, b->path);
    });
    for (const Node* part : parts) {
      Suspects deeper = chosen_;
      deeper[i].module = part;
      deeper[i].entries = full_widening(*part, recipe_, fp32);
      if (deeper[i].entries.empty()) continue;
      if (part != parts[0] && !can_go_on()) break;
      if (!passes(deeper)) continue;
      chosen_ = std::move(deeper);
      return true;
    }
    return false;
  }

  void refine_together() {
    std::vector<Suspects> options;
    for (const Entries& way : ways_to_widen(model_)) {
      Suspects option;
      for (Suspect suspect : chosen_) {
        if (suspect.site != nullptr) {
          Entries own = part_of(*suspect.site, recipe_, way);
          if (!own.empty()) suspect.entries = std::move(own);
        }
        option.push_back(std::move(suspect));
      }
      options.push_back(std::move(option));
    }
    options.push_back(chosen_);
    take_cheapest(options);
  }

  // The error is spread over the model, so a role is at fault.
  std::optional<Fix> widen_everywhere() {
    // The place of the first overflow is worth naming, even if the fix then covers it unnamed. So
    // are sites whose cure halves the error.
    Suspects covered;
    if (!chosen_.empty() && chosen_[0].site != nullptr && chosen_[0].overflow) {
      const auto overflows =
          std::count_if(chosen_.begin(), chosen_.end(), [](auto& s) { return s.overflow; });
      if (size_t(overflows) <= few_sites) covered = {chosen_[0]};
    }
    std::erase_if(chosen_, [](const Suspect& s) { return s.site != nullptr; });
    const Outcome before = outcome(chosen_);
    const std::optional<NonFinite> overflow =
        covered.empty() ? judge_.overflow(text(chosen_)) : std::nullopt;
    for (const Suspects& sites : {magnifiers_, likeliest_}) {
      if (!covered.empty() || overflow || sites.empty()) continue;
      if (judge_.gains(text(chosen_), text(joined(chosen_, sites, sites.size())), 0.75))
        covered = sites;
    }
    spread_over_ = text(chosen_);
    trials_.subject.purpose = "widening a role in the whole model";
    const auto option = [&](const Entries& entries) {
      Suspects all = chosen_;
      for (const std::string& entry : entries) {
        all.push_back(role_wide({entry}, before.error));
        all.back().overflow = overflow;
      }
      return all;
    };
    std::vector<Suspects> options;
    for (const Entries& way : ways_to_widen(model_)) {
      options.push_back(option(way));
    }
    for (const std::string& entry :
         each_alone(model_, text(chosen_), {"residual", "reduce", "grads"})) {
      options.push_back(option({entry}));
    }
    const auto all_in = [&](const Format& target) {
      Entries entries = full_widening(model_, text(chosen_), target);
      // Moments leave the gradient alone, but a run may not survive them.
      for (const std::string& entry : each_alone(model_, text(chosen_), {"moments"}))
        entries.push_back(entry);
      return option(entries);
    };
    if (!take_cheapest(options) && !take_cheapest({all_in(fp32)}) &&
        !take_cheapest({all_in(fp64)})) {
      return std::nullopt;
    }
    drop_the_needless();
    return result(covered);
  }

  Trials& trials_;
  Judge& judge_;
  const std::string& recipe_;
  const Examination& seen_;
  const Node& model_;
  std::vector<const Node*> sites_;
  std::vector<OpError> map_;
  Suspects chosen_;
  std::optional<Suspects> last_passed_;
  std::optional<Suspect> first_overflow_;
  // The sites that magnify an error, and the one whose ops add the most.
  Suspects magnifiers_, likeliest_;
  bool minimal_ = true, narrowed_ = false, has_causes_ = false;
  // Once no few sites are to blame: the recipe in which a role is to be widened.
  std::optional<std::string> spread_over_;
  // The entries that cure the whole model with room to spare, once `narrow_down` has found some.
  Entries kind_;
};

}  // namespace

std::optional<Fix> find_fix(Trials& trials, Judge& judge, const std::string& recipe,
                            const Examination& seen) {
  return Search(trials, judge, recipe, seen).run();
}

}  // namespace guardbit::detail
