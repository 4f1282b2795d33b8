// Ops that choose among the elements along the last axis.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/context.h"
#include "engine/error.h"
#include "ops/ops.h"

namespace guardbit {
namespace {

std::vector<int32_t> largest(std::string_view op, const Tensor& x, int64_t k) {
  const int64_t width = x.size(-1);
  if (k < 1 || k > width) {
    refuse("{}: it cannot choose {} along the last axis of {}.", op, k, to_string(x.shape()));
  }
  const std::vector<double> values = x.to_vector<double>();
  std::vector<int32_t> chosen, order(width);
  for (auto row = values.begin(); row != values.end(); row += width) {
    const auto key = [&](int32_t i) {
      return std::tuple(std::isnan(row[i]), std::isnan(row[i]) ? 0 : row[i], -i);
    };
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + k, order.end(),
                      [&](int32_t a, int32_t b) { return key(a) > key(b); });
    chosen.insert(chosen.end(), order.begin(), order.begin() + k);
  }
  if (const auto& on_choice = detail::ambient().on_choice) on_choice(chosen, k);
  return chosen;
}

}  // namespace

Tensor gather(const Tensor& x, std::span<const int32_t> indices, int64_t k) {
  const int64_t width = x.size(-1);
  Shape shape = x.shape();
  shape.back() = k;
  if (k < 0 || element_count(shape) != std::ssize(indices) || x.count() > INT32_MAX) {
    refuse(
        "gather: it takes {} indices for each run of {}, and under 2^31 elements, but has {} "
        "indices.",
        k, to_string(x.shape()), indices.size());
  }
  std::vector<int32_t> places(indices.size());
  for (int64_t i = 0; i < std::ssize(indices); ++i) {
    if (indices[i] < 0 || indices[i] >= width) {
      refuse("gather: the index {} is outside an axis of {}.", indices[i], width);
    }
    places[i] = int32_t(i / k * width + indices[i]);
  }
  return reshape(take_rows(reshape(x, {x.count(), 1}), places), shape);
}

Top topk(const Tensor& x, int64_t k) {
  Top top{.indices = largest("topk", x, k)};
  top.values = gather(x, top.indices, k);
  return top;
}

std::vector<int32_t> argmax(const Tensor& x) { return largest("argmax", x, 1); }

}  // namespace guardbit
