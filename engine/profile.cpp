#include "engine/profile.h"

#include <algorithm>
#include <utility>

namespace guardbit::detail {
namespace {

thread_local Profile* active = nullptr;

}  // namespace

Profile::Profile() : outer_(std::exchange(active, this)) {}
Profile::~Profile() { active = outer_; }

void Profile::follow(Device& device) {
  if (active != nullptr) active->device_ = &device;
}

void Profile::turn_to(Row* row) {
  if (device_ != nullptr && std::uncaught_exceptions() == 0) device_->synchronize();
  const Clock::time_point now = Clock::now();
  if (first_ == Clock::time_point()) first_ = since_ = now;
  current_->seconds += Seconds(now - std::exchange(since_, now)).count();
  current_ = row;
}

std::vector<Profile::Row> Profile::rows() const {
  std::vector<Row> all;
  for (const auto& [name, row] : rows_) {
    if (row.seconds > 0) all.push_back(row);
  }
  std::sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.seconds > b.seconds; });
  return all;
}

Section::Section(std::string_view name, std::string_view detail) {
  if (active == nullptr) return;
  outer_ = active->current_;
  std::string path = outer_->name;
  path.append(path.empty() ? "" : ", ").append(name);
  if (!detail.empty()) path.append(" ").append(detail);
  active->turn_to(&active->rows_.try_emplace(path, Profile::Row{path}).first->second);
}

Section::~Section() noexcept(false) {
  if (outer_ != nullptr) active->turn_to(outer_);
}

void count_flops(double flops) {
  if (active != nullptr) active->current_->flops += flops;
}

void count_tasks(int64_t tasks) {
  if (active == nullptr || active->current_->name.empty()) return;
  active->current_->loops += 1;
  active->current_->tasks += tasks;
}

}  // namespace guardbit::detail
