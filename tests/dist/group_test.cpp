// The collectives, and the order of sums. Both transports run this file.

#include <catch2/catch.hpp>

#include "dist/shards.h"
#include "ops/ops.h"
#include "tests/dist/ranks.h"

using namespace guardbit;
using namespace guardbit::testing;
using Values = std::vector<double>;

namespace {

// What a rank holds, which any other can work out.
Tensor held_by(int rank, int64_t count, const Format& format) {
  return uniform({count}, -1, 1, Seed{3}.with(rank)).to(format);
}

Values row(const Tensor& x, int64_t i) { return x.sliced(0, i, i + 1).to_vector<double>(); }

}  // namespace

TEST_CASE("all-gather gives each rank everyone's tensor, in rank order") {
  const int64_t count = GENERATE(0, 1, 1001, 70001);
  const Format format = GENERATE(bf16, fp64);
  const Tensor all =
      world().all_gather(held_by(world().rank(), count, format).to(rank_device())).get();
  REQUIRE(all.shape() == Shape{world_size, count});
  for (int rank = 0; rank < world_size && count > 0; ++rank) {
    CHECK(row(all, rank) == held_by(rank, count, format).to_vector<double>());
  }
}

TEST_CASE("all-to-all gives each rank its piece of everyone's tensor") {
  const int64_t piece = GENERATE(1, 333, 40001);
  const int self = world().rank();
  const Tensor all =
      world().all_to_all(held_by(self, world_size * piece, fp16).to(rank_device())).get();
  for (int rank = 0; rank < world_size; ++rank) {
    const Tensor theirs = held_by(rank, world_size * piece, fp16);
    CHECK(row(all, rank) == row(theirs.reshaped({world_size, piece}), self));
  }
}

TEST_CASE("ranks pass tensors to the next, with gaps and scales, while one takes no part") {
  const int self = world().rank();
  const auto matrix_of = [](int rank) { return held_by(rank, 15, fp32).reshaped({3, 5}).to(int8); };
  const Tensor own = matrix_of(self).to(rank_device()),
               room = Tensor::zeros({3, 4}, int8, rank_device());
  std::vector<Message> sends, receives;
  if (self < 2) sends = {{self + 1, own.sliced(1, 1, 3)}};
  if (self == 1 || self == 2) receives = {{self - 1, room.sliced(1, 2, 4)}};
  world().exchange(sends, receives);
  const Values expected =
      receives.empty() ? Values(6) : matrix_of(self - 1).sliced(1, 1, 3).to_vector<double>();
  CHECK(room.sliced(1, 2, 4).to_vector<double>() == expected);
}

TEST_CASE("transfers on several groups can be under way at once, and be waited for in any order") {
  const Mesh& grid = mesh(2, 2);
  const double self = world().rank(), column = world().rank() % 2, first = self - column;
  const auto start = [&](const Group& group) {
    return group.all_gather(Tensor::from({self}, {1}, fp32, rank_device()));
  };
  Transfer data = start(grid.data), tensor = start(grid.tensor), all = start(grid.world);
  CHECK(all.get().to_vector<double>() == Values{0, 1, 2, 3});
  CHECK(data.get().to_vector<double>() == Values{column, column + 2});
  CHECK(tensor.get().to_vector<double>() == Values{first, first + 1});
}

TEST_CASE("a sum over ranks is made in fp32, in rank order, and rounded once") {
  const int64_t count = GENERATE(5, 1 << 14, (1 << 14) + 1);
  std::vector<float> total(count);
  for (int rank = 0; rank < world_size; ++rank) {
    const std::vector<float> terms = held_by(rank, count, fp32).to_vector<float>();
    for (int64_t i = 0; i < count; ++i) total[i] += terms[i];
  }
  const Tensor own = held_by(world().rank(), count, fp32).to(rank_device());
  for (const Format& format : {fp32, bf16}) {
    const Tensor expected = Tensor::from({total.begin(), total.end()}, {count}, format);
    CHECK(world().sum(own, format).to_vector<double>() == expected.to_vector<double>());
  }
}

TEST_CASE("reduce and grads round the same on one rank as on many") {
  const auto total = [](const Values& terms, const char* text, int fsdp) {
    Module model;
    const Parameter* weight = model.add_parameter("w", {1}, constant_source(1));
    const Recipe recipe(text);
    Shards shards(model, {}, recipe, rank_device(), mesh(fsdp, 1));
    shards.backward(std::ssize(terms), [&](int64_t j) {
      const Context context(recipe);
      const Tensor y = weight->value * terms[j];
      return Loss{y, y};
    });
    return shards.whole(*weight, weight->gradient).item<double>();
  };
  const int fsdp = GENERATE(1, 2, 3, 4);
  CAPTURE(fsdp);
  CHECK(total({256, 1, 1, -256}, "fp32", fsdp) == 2);
  CHECK(total({256, 1, 1, -256}, "fp32,reduce=bf16", fsdp) == 2);
  CHECK(total({256, 1, 1, -256}, "fp32,grads=bf16", fsdp) == 0);
  CHECK(total({257, 1}, "fp32,reduce=bf16", fsdp) == 257);
  CHECK(total(Values(512, 1), "fp32", fsdp) == 512);
  CHECK(total(Values(512, 1), "fp32,grads=bf16", fsdp) == 256);
}
