// Ranks as threads have no timeout, so none may be left waiting.

#include "dist/threads.h"

#include <catch2/catch.hpp>

#include "engine/error.h"

using namespace guardbit;

TEST_CASE("a rank that waits for one that has returned fails, and names it") {
  const auto work = [](const Mesh& mesh) {
    if (mesh.leads()) mesh.world.gather_text("anyone?");
  };
  CHECK_THROWS_WITH(on_ranks({.fsdp = 2}, work), "rank 1 ended while rank 0 waited for it.");
}

TEST_CASE("the failure that is thrown is the first, and not that of the ranks left waiting") {
  const auto work = [](const Mesh& mesh) {
    if (mesh.leads()) refuse("the cause");
    mesh.world.gather_text("anyone?");
  };
  CHECK_THROWS_WITH(on_ranks({.fsdp = 2, .tp = 2}, work), "the cause");
}
