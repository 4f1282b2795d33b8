#include "cli/options.h"
#include "engine/text.h"

namespace guardbit::cli {
namespace {

constexpr std::array table{
    Command{
        "train", "Train a model, or a LoRA adapter for it",
        "--model HuggingFaceTB/SmolLM2-135M-Instruct --data samples/opposites.jsonl --lora-rank 8",
        train_command},
    Command{
        "eval", "Measure loss and perplexity",
        "--model openai-community/gpt2 --data samples/text.txt --precision int8 --reference fp32",
        eval_command},
    Command{"generate", "Answer or continue a prompt, or answer each row of a file",
            "--adapter runs/1 --prompt \"Name a colour.\"", generate_command},
    Command{"merge", "Fold an adapter into its model, or export a checkpoint",
            "--adapter runs/1 --out merged", merge_command},
    Command{"tokenize", "Print the token ids of a text file",
            "--model openai-community/gpt2 --data samples/text.txt", tokenize_command},
    Command{"rows", "Write a file's rows as token ids, or as messages for the model's own template",
            "--model HuggingFaceTB/SmolLM2-135M-Instruct --data samples/opposites.jsonl --out "
            "messages.jsonl",
            rows_command},
    Command{"formats", "Describe number formats, round numbers, or measure a model's weights",
            "e4m3 mxfp4 --round 0.1 500", formats_command},
    Command{"plan", "Show a run's formats, warnings and memory, from config.json alone",
            "--model config.json --lora-rank 8 --precision fp16-mixed,frozen=int8", plan_command},
    Command{
        "diagnose", "Find where a recipe loses accuracy, and the smallest cure",
        "--model openai-community/gpt2 --data samples/text.txt --precision fp16-mixed --batch 1",
        diagnose_command},
    Command{
        "compare", "Train under several recipes and seeds, and tell differences from noise",
        "--model tiny --data samples/text.txt --steps 20 --precision fp32 --precision bf16-true",
        compare_command},
    Command{"bench", "Measure speed, memory and error under several recipes, beside PyTorch",
            "--gemm 1024x1536x576 --model tiny --precision fp32 bf16 int8 --peer torch --out bench",
            bench_command},
    Command{"replay", "Take a run's steps again on any mesh, and check that they match its record",
            "runs/1 --step 40", replay_command},
    Command{"lesson", "List the lessons, or run one: a failure of low precision, and its cure",
            "loss-scaling --micro-batches 1024 --out runs/lesson", lesson_command},
    Command{"samples", "Write the sample data that the examples use", "--out samples",
            samples_command},
    Command{"selftest", "Check every op on a device against fp64", "--device cuda",
            selftest_command},
};

}  // namespace

std::span<const Command> commands() { return table; }

bool is_command(std::string_view name) {
  return std::ranges::count(table, name, &Command::name) > 0;
}

const Command& find_command(std::string_view name) {
  std::vector<std::string> names;
  for (const Command& command : table) {
    if (command.name == name) return command;
    names.emplace_back(command.name);
  }
  refuse("\"{}\" is not a command. {}", name, choices(name, names));
}

int run(const Command& command, Options& options) {
  return options.profile ? run_profiled(command, options) : command.run(options);
}

}  // namespace guardbit::cli
