// Runs programs of ops as C++ users do, all on one tape, for test_package_programs.py to check.
// Each line of input is a program in JSON. Each line of output has its result and its gradients.

#include <iostream>
#include <nlohmann/json.hpp>

#include "guardbit.h"
#include "python/ops.h"

using namespace guardbit;

namespace {

Json run(const Json& program) {
  Tape tape;
  Tensors made, watched;
  for (const Json& step : program.at("steps")) {
    if (step.contains("values")) {
      const std::vector<double> values = step["values"];
      made.push_back(Tensor::from(values, step["shape"].get<Shape>(), fp64));
      if (step["is_watched"]) tape.watch(watched.emplace_back(made.back()));
      continue;
    }
    python::Arguments arguments{{}, step["number"], step["integers"], step["format"]};
    for (const size_t input : step["inputs"]) arguments.x.push_back(made.at(input));
    made.push_back(python::run_op(step["op"].get<std::string>(), arguments));
  }
  const Tensor& result = made.at(program.at("result"));
  tape.backward(result);
  Json answer = Json::array({result.to_vector<double>()});
  for (const Tensor& x : watched) answer.push_back(tape.gradient(x).to_vector<double>());
  return answer;
}

}  // namespace

int main() try {
  for (std::string line; std::getline(std::cin, line);) std::cout << run(Json::parse(line)) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
