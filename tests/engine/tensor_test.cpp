#include "engine/tensor.h"

#include <algorithm>
#include <catch2/catch.hpp>
#include <cmath>

#include "engine/error.h"
#include "ops/reference/formulas.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using Catch::Contains;
using testing::values;
using testing::Values;

Tensor counting(const Shape& shape, const Format& format = fp32) {
  Values numbers(element_count(shape));
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = double(i);
  return Tensor::from(numbers, shape, format);
}

TEST_CASE("a tensor takes its format's true width") {
  CHECK(Tensor::zeros({3, 5}, bf16).bytes() == 30);
  CHECK(Tensor::zeros({3, 5}, fp64).bytes() == 120);
  CHECK(counting({3, 5}).to(int8).bytes() == 15);
  CHECK(values(Tensor::zeros({3}, fp16)) == Values{0, 0, 0});
  CHECK(Tensor::scalar(0.1, bf16).item<double>() == 0.10009765625);
  CHECK(Tensor::scalar(1, bf16).shape().empty());
  const std::vector<int32_t> ids{-1, 16777217};
  CHECK(Tensor::indices(ids).to_vector<int32_t>() == ids);
}

TEST_CASE("views share memory, and clones do not") {
  const Tensor x = counting({2, 3}), copy = x.clone();
  CHECK(values(x.transposed()) == Values{0, 3, 1, 4, 2, 5});
  CHECK(values(x.sliced(-1, 1, 3)) == Values{1, 2, 4, 5});
  CHECK(values(x.sliced(1, 2, 3).broadcast({2, 2})) == Values{2, 2, 5, 5});
  CHECK(x.reshaped({3, 2}).data() == x.data());
  CHECK(x.contiguous().data() == x.data());
  CHECK(x.to(fp32).id() == x.id());
  CHECK(x.transposed().id() != x.id());
  CHECK(x.sliced(0, 1, 2).is_contiguous());
  CHECK_FALSE(x.sliced(1, 1, 2).is_contiguous());

  x.transposed().sliced(0, 1, 2).assign(Tensor::from({-1, -4}, {1, 2}, bf16));
  CHECK(values(x) == Values{0, -1, 2, 3, -4, 5});
  CHECK(values(copy) == Values{0, 1, 2, 3, 4, 5});
}

TEST_CASE("a random chain of views reads the elements that index arithmetic names") {
  for (uint64_t trial = 0; trial < 300; ++trial) {
    uint64_t draws = 0;
    const auto below = [&](int64_t n) { return int(Seed{trial}.bits(draws++) % n); };
    Shape shape(1 + below(max_rank));
    for (int64_t& size : shape) size = 1 + below(3);
    Tensor x = counting(shape, trial % 2 == 0 ? fp16 : fp32);
    Values expected = values(x);
    for (int step = 0; step < 5; ++step) {
      shape = x.shape();
      const int axis = below(x.rank()), other = below(x.rank()), begin = below(shape[axis]);
      reference::Indices from;
      if (shape[axis] == 1) {
        Shape wider = shape;
        wider[axis] = 3;
        x = x.broadcast(wider);
        from = reference::broadcast_indices(shape, wider);
      } else if (below(2) == 0) {
        x = x.transposed(axis, other);
        from = reference::transpose_indices(shape, axis, other);
      } else {
        x = x.sliced(axis, begin, shape[axis]);
        from = reference::slice_indices(shape, axis, begin, shape[axis]);
      }
      expected = gather(reference::Bounded(expected, 1, fp64), from).value;
    }
    CAPTURE(trial);
    REQUIRE(values(x) == expected);
    REQUIRE(values(x.reshaped({x.count()}).to(fp64)) == expected);
  }
}

TEST_CASE("rebinding reaches every copy of a handle") {
  const Tensor x = counting({2});
  const Tensors copies{x};
  x.rebind(Tensor::from({7, 8}, {2}, fp32));
  CHECK(values(copies[0]) == Values{7, 8});
  CHECK(copies[0].id() == x.id());
}

TEST_CASE("bytes can be read as another format") {
  const Tensor x = Tensor::from({0, 1.5}, {2}, fp32);
  CHECK(values(x.reinterpreted(4, {2}, bf16)) == Values{0, 1.5});
  CHECK_THROWS_AS(x.reinterpreted(4, {3}, bf16), InputError);
}

TEST_CASE("a slice of a random tensor can be drawn alone") {
  CHECK(values(uniform({5}, -1, 3, Seed{1}, 7)) ==
        values(uniform({12}, -1, 3, Seed{1}).sliced(0, 7, 12)));
  CHECK(values(normal({5}, 2, Seed{1}, 7)) == values(normal({12}, 2, Seed{1}).sliced(0, 7, 12)));
  const Values drawn = values(uniform({1000}, -1, 3, Seed{1}));
  const auto [low, high] = std::minmax_element(drawn.begin(), drawn.end());
  CHECK((-1 <= *low && *low < -0.9 && 2.9 < *high && *high < 3));
}

TEST_CASE("impossible shapes and views are refused") {
  const Tensor x = counting({2, 3});
  CHECK_THROWS_AS(Tensor::empty({2, -1}, fp32), InputError);
  CHECK_THROWS_AS(Tensor::empty(Shape(max_rank + 1, 1), fp32), InputError);
  CHECK_THROWS_AS(Tensor::empty({int64_t{1} << 32, int64_t{1} << 32}, fp32), InputError);
  CHECK_THROWS_WITH(Tensor::from({1, 2}, {3}, fp32), Contains("[3]"));
  CHECK_THROWS_WITH(x.reshaped({4}), Contains("[2, 3]") && Contains("[4]"));
  CHECK_THROWS_AS(x.sliced(0, 2, 1), InputError);
  CHECK_THROWS_AS(x.sliced(0, -1, 1), InputError);
  CHECK_THROWS_AS(x.broadcast({4, 3}), InputError);
  CHECK_THROWS_AS(x.size(2), InputError);
  CHECK_THROWS_AS(x.item<float>(), InputError);
  CHECK_THROWS_AS(x.assign(x.transposed()), InputError);
  CHECK_THROWS_AS(counting({6}).to(int8), InputError);
  CHECK_THROWS_WITH(open_device("tpu"), Contains("tpu") && Contains("cpu"));
}

Values codes_of(const Tensor& x) {
  const auto* codes = static_cast<const int8_t*>(x.data());
  return {codes, codes + x.count()};
}

TEST_CASE("int8 gives each row the scale absmax / 127, and ties the even code") {
  const Tensor x =
      Tensor::from({127, 10.25, 0.5, 1.5, -254, 5, 7, -1, 0, 0, 0, 0}, {3, 4}, fp32).to(int8);
  CHECK(codes_of(x) == Values{127, 10, 0, 2, -127, 2, 4, 0, 0, 0, 0, 0});
  CHECK(values(x.scales().sliced(0, 0, 2)) == Values{1, 2});
  CHECK(values(x.to(fp32)) == Values{127, 10, 0, 2, -254, 4, 8, 0, 0, 0, 0, 0});
}

TEST_CASE("int8 is within half a step of any row, whatever its size") {
  const double size = GENERATE(1e-30, 0.02, 1e30);
  const Tensor x = normal({9, 131}, size, Seed{2}).to(GENERATE(fp64, fp32, bf16));
  const Tensor quantised = x.to(int8);
  const Values before = values(x), after = values(quantised.to(fp64));
  for (int row = 0; row < 9; ++row) {
    double absmax = 0, worst = 0;
    for (int j = row * 131; j < (row + 1) * 131; ++j) {
      absmax = std::max(absmax, std::fabs(before[j]));
      worst = math::maximum(worst, std::fabs(after[j] - before[j]));
    }
    // The scale, the quotient and the product are each rounded to fp32.
    CHECK(worst <= absmax * (0.5 / 127 + 3 * unit_roundoff(fp32)));
  }
  CHECK(codes_of(quantised.to(fp32).to(int8)) == codes_of(quantised));
  CHECK(codes_of(x.transposed().clone().transposed().to(int8)) == codes_of(quantised));
}

TEST_CASE("int8 does not turn a value that is not finite into a plausible one") {
  const Tensor x = Tensor::from({1, GENERATE(NAN, INFINITY), 127, 2}, {2, 2}, fp32);
  const Values after = values(x.to(int8).to(fp32));
  CHECK_FALSE(std::isfinite(after[1]));
  CHECK(after[3] == 2);
}

TEST_CASE("a borrowed tensor reads its lender's memory, and keeps it alive through a view") {
  auto lent = std::make_shared<std::array<float, 6>>(std::array<float, 6>{0, 1, 2, 3, 4, 5});
  const std::weak_ptr watcher = lent;
  CHECK_THROWS_AS(Tensor::borrow(lent, {2, 3}, {-1, 2}, fp32), InputError);
  CHECK_THROWS_AS(Tensor::borrow(lent, {2, 3}, {3, 1}, int8), InputError);
  Tensor row = Tensor::borrow(lent, {2, 3}, {1, 2}, fp32).sliced(0, 1, 2);
  (*lent)[3] = 30;
  lent.reset();
  CHECK(row.to_vector<float>() == std::vector<float>{1, 30, 5});
  row = {};
  CHECK(watcher.expired());
}

}  // namespace
}  // namespace guardbit
