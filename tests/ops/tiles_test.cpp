#include "ops/cpu/gemm/tiles.h"

#include <catch2/catch.hpp>
#include <stdexcept>
#include <thread>

#include "engine/random.h"

namespace guardbit::detail {
namespace {

TEST_CASE("places cover a result once, whatever its shape and the threads") {
  for (uint64_t trial = 0; trial < 100; ++trial) {
    const Seed seed{trial};
    const auto draw = [&](uint64_t i, uint64_t most) { return int64_t(1 + seed.bits(i) % most); };
    const int64_t m = draw(0, 2500), n = draw(1, 200), threads = draw(2, 70);
    std::vector<int> covered(m * n);
    for (const Place& p : places_of(m, n, threads, 6, 16, draw(3, 300))) {
      REQUIRE((p.rows > 0 && p.columns > 0 && p.row + p.rows <= m && p.column + p.columns <= n));
      for (int64_t i = 0; i < p.rows * p.columns; ++i) {
        ++covered[(p.row + i / p.columns) * n + p.column + i % p.columns];
      }
    }
    CHECK(std::count(covered.begin(), covered.end(), 1) == m * n);
  }
}

// The host stays in its first step until a guest has taken one. Returns how many steps were done
// after the same rows' earlier slabs.
int share(Tile& tile, bool guest_fails) {
  std::atomic<bool> begun = false, joined = false;
  std::atomic<int> in_order = 0;
  std::vector<int64_t> slabs(tile.rows);
  const auto count = [&](Tile::Step step) { in_order += int(slabs[step.row]++ == step.slab); };
  std::jthread guest([&] {
    begun.wait(false);
    try {
      tile.work_as_guest([&](Tile::Step step, Tile::Step) {
        joined = true;
        if (guest_fails) throw std::runtime_error("out of memory");
        count(step);
      });
    } catch (const std::runtime_error&) {
      in_order -= 1000;
    }
  });
  tile.work_as_host(nullptr, [&](Tile::Step step, Tile::Step) {
    begun = true;
    begun.notify_one();
    while (!joined) std::this_thread::yield();
    count(step);
  });
  guest.join();
  return in_order;
}

TEST_CASE("a host and its guest take each step once, and each row's slabs in order") {
  Tile tile({0, 50, 0, 16}, 40, 12);
  CHECK(share(tile, false) == 5 * 40);
}

TEST_CASE("a host does not wait for a guest that has failed") {
  Tile tile({0, 50, 0, 16}, 40, 12);
  CHECK(share(tile, true) < 0);
}

}  // namespace
}  // namespace guardbit::detail
