// The benchmark's statistics, on runners whose times are made up.

#include "lab/bench/turns.h"

#include <catch2/catch.hpp>

namespace guardbit {
namespace {

// Its n-th turn takes `each(n)` seconds a step, and is kept waiting for the share `waited(n)`.
Runner scripted(
    const std::function<double(int)>& each,
    const std::function<double(int)>& waited = [](int) { return 0.0; }) {
  return [=, n = 0](int64_t steps) mutable {
    ++n;
    return TimedTurn{each(n) * double(steps), waited(n)};
  };
}

std::optional<Timing> alone(const Runner& runner) { return take_turns({&runner, 1}, 1)[0]; }

TEST_CASE("a timing is the median of the turns, with the distance between their quartiles") {
  const auto timing = alone(scripted([](int n) { return std::array{1.0, 1.2, 1.1}.at(n - 1); }));
  REQUIRE(timing);
  CHECK(timing->turns == 3);
  CHECK(timing->seconds == 1.1);
  CHECK(timing->spread == Approx(0.1 / 1.1));
}

TEST_CASE("a quick step is repeated to fill a turn, and the cold first one does not count") {
  const auto timing = alone(scripted([](int n) { return n == 1 ? 1e-3 : 1e-6; }));
  REQUIRE(timing);
  CHECK(timing->seconds == Approx(1e-6));
  CHECK(timing->spread == Approx(0).margin(1e-9));
}

TEST_CASE("a busy spell is measured again, and a machine that stays busy gives no figure") {
  const auto spell = [](int n) { return n < 5 ? 0.5 : 0.0; };
  CHECK(alone(scripted([](int n) { return n < 5 ? 2.0 : 1.0; }, spell)).value().seconds == 1);
  CHECK(!alone(scripted([](int) { return 2.0; }, [](int) { return 0.5; })));
  CHECK(!alone(scripted([](int n) { return n % 2 == 0 ? 1.0 : 3.0; })));
}

TEST_CASE("runners alternate, and one that fails leaves the others their figures") {
  std::string order;
  const auto named = [&](char name, bool fails) -> Runner {
    return [&order, name, fails](int64_t steps) -> std::optional<TimedTurn> {
      order += name;
      return fails ? std::nullopt : std::optional(TimedTurn{double(steps)});
    };
  };
  const std::vector runners{named('a', false), named('x', true), named('b', false),
                            named('y', false)};
  const auto timings = take_turns(runners, 1, 1);
  CHECK(order == "axbyabyaby");
  CHECK((timings[0] && !timings[1] && timings[2] && timings[3]));
}

}  // namespace
}  // namespace guardbit
