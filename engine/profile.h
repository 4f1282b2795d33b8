#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "engine/device.h"

namespace guardbit::detail {

/// While it lives, this thread's time is charged to the innermost open Section. The time between
/// two sections has a row too; that before the first and after the last has none.
class Profile {
 public:
  struct Row {
    /// The names of the nested sections, with commas between. Empty for the time outside all.
    std::string name;
    double seconds = 0, flops = 0;
    /// The parallel loops that were run, and the tasks that they were cut into.
    int64_t loops = 0, tasks = 0;
  };

  Profile();
  ~Profile();
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;

  /// The longest first.
  std::vector<Row> rows() const;
  /// From the profile's start to the first section, and from there to the end of the last.
  double seconds_before_first() const { return Seconds(first_ - start_).count(); }
  double seconds() const { return Seconds(since_ - first_).count(); }

  /// From now on this thread's profile, if it has one, waits for the device's work at both ends of
  /// each section. Otherwise it would time only the queueing of that work.
  static void follow(Device& device);
  const Device& device() const { return device_ != nullptr ? *device_ : cpu(); }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  friend class Section;
  friend void count_flops(double flops);
  friend void count_tasks(int64_t tasks);

  // Charges the time so far to the current row, and goes on with `row`.
  void turn_to(Row* row);

  std::map<std::string, Row> rows_;
  Row* current_ = &rows_[""];
  Clock::time_point start_ = Clock::now(), first_, since_;
  Device* device_ = nullptr;
  Profile* outer_;
};

/// A named stretch of work, such as one pass of an op. It does nothing without a Profile.
class Section {
 public:
  explicit Section(std::string_view name, std::string_view detail = {});
  ~Section() noexcept(false);
  Section(const Section&) = delete;
  Section& operator=(const Section&) = delete;

 private:
  Profile::Row* outer_ = nullptr;
};

void count_flops(double flops);
void count_tasks(int64_t tasks);

}  // namespace guardbit::detail
