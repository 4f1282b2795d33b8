#include "engine/recipe.h"

#include <algorithm>
#include <catch2/catch.hpp>

#include "engine/error.h"
#include "engine/random.h"

namespace guardbit {
namespace {

using Catch::Contains;

MatmulFormats operands(const Format& f) { return {f, f, f, f, f, f}; }

// In the order of Formats: weights, frozen, compute, residual, scores, logits, matmul, accumulate,
// grads, reduce, the two moments, the unscaled matmul, update, attention, the cache and muon.
Formats mixed(const Format& half) {
  return {fp32,
          half,
          half,
          fp32,
          fp32,
          fp32,
          operands(half),
          fp32,
          fp32,
          fp32,
          fp32,
          fp32,
          operands(half),
          UpdateRule::nearest,
          {half, half, half, half, half, fp32},
          half,
          half,
          bf16};
}
Formats pure(const Format& f, const Format& wide = fp32) {
  return {f,
          f,
          f,
          f,
          wide,
          wide,
          operands(f),
          wide,
          f,
          f,
          f,
          f,
          operands(f),
          UpdateRule::nearest,
          {f, f, f, f, f, wide},
          f,
          f,
          wide == fp64 ? fp64 : bf16};
}

Formats in_block(std::string_view text) { return Recipe(text).at("layers.0.up", Reach::always); }

TEST_CASE("each preset sets the roles that its name promises") {
  CHECK(Recipe().at("") == mixed(bf16));
  CHECK(in_block("fp64") == pure(fp64, fp64));
  CHECK(in_block("fp32") == pure(fp32));
  CHECK(in_block("bf16-mixed") == mixed(bf16));
  CHECK(in_block("fp16-mixed") == mixed(fp16));
  CHECK(in_block("bf16-true") == pure(bf16));
  CHECK(in_block("fp16-true") == pure(fp16));
  Formats expected = pure(fp32);
  expected.matmul = expected.unscaled_matmul = operands(tf32);
  CHECK(in_block("tf32") == expected);
  expected = mixed(bf16);
  expected.frozen = int8;
  CHECK(in_block("int8") == expected);

  expected.frozen = parse_format("nf4");
  CHECK(in_block("nf4") == expected);

  expected = mixed(fp16);
  expected.frozen = expected.matmul.forward_weight = int8;
  expected.matmul.forward_input = parse_format("int8/outliers6");
  CHECK(in_block("llm-int8") == expected);
  const auto scaled = [](const std::array<const char*, 6>& names) {
    Formats f = mixed(bf16);
    f.matmul = {parse_format(names[0]), parse_format(names[1]), parse_format(names[2]),
                parse_format(names[3]), parse_format(names[4]), parse_format(names[5])};
    return f;
  };
  for (const char* mx : {"mxfp8", "mxfp4"}) CHECK(in_block(mx) == scaled({mx, mx, mx, mx, mx, mx}));
  const char *narrow = "e4m3/tensor", *long_range = "e5m2/tensor", *tiles = "nvfp4/block16x16";
  CHECK(in_block("fp8") == scaled({narrow, narrow, long_range, narrow, long_range, narrow}));
  CHECK(in_block("nvfp4") == scaled({"nvfp4", tiles, "nvfp4/stochastic", tiles,
                                     "nvfp4/stochastic/hadamard", "nvfp4/hadamard"}));

  for (const std::string& preset : Recipe::presets()) {
    CAPTURE(preset);
    CHECK(Recipe(preset).is_stochastic() == (preset == "nvfp4"));
    const LossScaling scaling = Recipe(preset).loss_scaling();
    CHECK(scaling.dynamic == (preset == "fp16-mixed" || preset == "llm-int8"));
    CHECK(scaling.initial == (scaling.dynamic ? 65536 : 1));
  }
}

TEST_CASE("Lightning's spellings are aliases") {
  for (const auto& names : {std::pair{"16-mixed", "fp16-mixed"},
                            {"16-true", "fp16-true"},
                            {"32-true", "fp32"},
                            {"64-true", "fp64"},
                            {"16", "fp16-mixed"},
                            {"bf16", "bf16-mixed"},
                            {"32", "fp32"},
                            {"64", "fp64"}}) {
    CAPTURE(names.first);
    CHECK(in_block(names.first) == in_block(names.second));
    CHECK(Recipe(names.first).loss_scaling().dynamic ==
          Recipe(names.second).loss_scaling().dynamic);
    CHECK(Recipe(names.first).text() == names.first);
  }
}

TEST_CASE("an entry changes its own role and no other") {
  for (const auto& [role, field] : {std::pair{"weights", &Formats::weights},
                                    {"frozen", &Formats::frozen},
                                    {"residual", &Formats::residual},
                                    {"scores", &Formats::scores},
                                    {"logits", &Formats::logits},
                                    {"cache.key", &Formats::cached_key},
                                    {"cache.value", &Formats::cached_value},
                                    {"muon", &Formats::muon},
                                    {"grads", &Formats::grads},
                                    {"reduce", &Formats::reduce},
                                    {"moments.first", &Formats::first_moment},
                                    {"moments.second", &Formats::second_moment}}) {
    Formats expected = mixed(bf16);
    expected.*field = fp16;
    CHECK(in_block(fmt::format("bf16-mixed,{}=fp16", role)) == expected);
  }
  CHECK(in_block("fp32,moments=bf16") == in_block("fp32,moments.first=bf16,moments.second=bf16"));
}

TEST_CASE("matmul follows compute until it is set, and is refined by pass and operand") {
  CHECK(in_block("bf16-mixed,compute=fp16").matmul == operands(fp16));
  CHECK(in_block("bf16-mixed,layers.0:compute=fp32").matmul == operands(fp32));
  CHECK(in_block("fp32,matmul=fp16,compute=bf16").matmul == operands(fp16));
  CHECK(in_block("fp32,matmul.dgrad=bf16,matmul.wgrad.input=fp16").matmul ==
        MatmulFormats{fp32, fp32, bf16, bf16, fp32, fp16});
  CHECK(in_block("fp32,matmul.forward.weight=fp16,matmul=bf16").matmul == operands(bf16));
}

TEST_CASE("a glob covers the modules that it matches and what is inside them") {
  const Recipe recipe("bf16-mixed,model.layers.2:compute=fp32,*.layers.2[6-9].mlp:compute=fp16");
  for (const char* path : {"model.layers.2", "model.layers.2.mlp.up_proj"}) {
    CHECK(recipe.at(path).compute == fp32);
  }
  for (const char* path : {"model.layers.26.mlp", "model.layers.29.mlp.up_proj"}) {
    CHECK(recipe.at(path).compute == fp16);
  }
  for (const char* path : {"", "model.layers", "model.layers.20", "model.layers.25.mlp",
                           "model.layers.26", "model.layers.26.mlp_norm"}) {
    CAPTURE(path);
    CHECK(recipe.at(path).compute == bf16);
  }
}

TEST_CASE("the later entry wins, however wide its reach") {
  CHECK(in_block("fp32,layers.0.up:compute=fp16,compute=bf16").compute == bf16);
  CHECK(in_block("fp32,layers.0.up:compute=fp16,layers:compute=bf16").compute == bf16);
  CHECK(in_block("fp32,compute=bf16,layers.0.up:compute=fp16").compute == fp16);
  CHECK_FALSE(Recipe("fp16-mixed,scale=none").loss_scaling().dynamic);
  CHECK(Recipe("fp16-mixed,scale=128").loss_scaling().initial == 128);
  CHECK_FALSE(Recipe("fp16-mixed,scale=128").loss_scaling().dynamic);
  CHECK(Recipe("bf16-true,scale=dynamic").loss_scaling().dynamic);
}

TEST_CASE("int8 reaches the blocks' base weights, and a head only by name") {
  const Recipe recipe("fp16-mixed,frozen=fp32,frozen=int8,lm_head:frozen=int8");
  CHECK(recipe.at("layers.0.up", Reach::always).frozen == int8);
  CHECK(recipe.at("lm_head", Reach::named).frozen == int8);
  CHECK(recipe.at("embed", Reach::named).frozen == fp32);
  CHECK(recipe.at("lm_head", Reach::none).frozen == fp32);
  CHECK(Recipe("int8").at("embed", Reach::named).frozen == bf16);
}

TEST_CASE("a recipe that is spelled out means the same") {
  const std::vector<std::string> presets = Recipe::presets();
  const std::array entries{"compute=fp16",   "a:compute=fp32", "a.b:matmul.wgrad=bf16",
                           "frozen=int8",    "c:frozen=int8",  "moments.first=bf16",
                           "scale=dynamic",  "scale=0.5",      "*b:weights=bf16",
                           "a:update=kahan", "matmul=mxfp4"};
  for (uint64_t trial = 0; trial < 100; ++trial) {
    std::string text = presets[trial % presets.size()];
    for (uint64_t i = 0; i < trial / 20; ++i) {
      text += fmt::format(",{}", entries[Seed{trial}.bits(i) % entries.size()]);
    }
    const Recipe recipe(text), again(recipe.spelled_out());
    CAPTURE(text, again.text());
    bool same = recipe.loss_scaling().dynamic == again.loss_scaling().dynamic &&
                recipe.loss_scaling().initial == again.loss_scaling().initial;
    for (const char* path : {"", "a", "a.b", "c"}) {
      for (const Reach reach : {Reach::none, Reach::named, Reach::always}) {
        same = same && recipe.at(path, reach) == again.at(path, reach);
      }
    }
    CHECK(same);
  }
  CHECK_THAT(Recipe("int8").spelled_out(), Contains("compute=bf16") && Contains("frozen=int8"));
}

std::string refusal(std::string_view text) {
  try {
    Recipe(text).check(std::vector<std::string>{"", "model", "model.layers.0", "lm_head"});
  } catch (const InputError& error) {
    return error.what();
  }
  return "accepted";
}

TEST_CASE("a typo is refused with its place and the likely word") {
  CHECK(refusal("bf16-mixed,model.layers.*:compute=fp32") == "accepted");
  CHECK_THAT(refusal("bf16-mxied"), Contains("bf16-mxied") && Contains("bf16-mixed"));
  CHECK_THAT(refusal("fp32,comptue=bf16"), Contains("comptue") && Contains("compute"));
  CHECK_THAT(refusal("fp32,compute=bf61"), Contains("bf61") && Contains("bf16"));
  CHECK_THAT(refusal("fp32,matmul.wgrd=bf16"), Contains("wgrd") && Contains("matmul.wgrad"));
  CHECK_THAT(refusal("fp32,scale=dynamc"), Contains("dynamc") && Contains("dynamic"));
  CHECK_THAT(refusal("fp32,model.layers.7:compute=bf16"), Contains("model.layers.7"));
  CHECK_THAT(refusal("fp32,compute"), Contains("compute") && Contains("="));
  CHECK_THAT(refusal("compute=bf16"), Contains("preset"));
  CHECK_THAT(refusal(""), Contains("preset"));
}

TEST_CASE("a value that a role cannot take is refused by name") {
  for (const char* entry :
       {"compute=", "=bf16", "compute=int8", "weights=int8/row", "grads=nvfp4", "compute=int32",
        "matmul.forward.grad=bf16", "model:scale=dynamic", "scale=0", "scale=-2", "scale=inf",
        "scale=nan", "scale=2x", "update=bf16", ":compute=fp32"}) {
    CHECK_THAT(refusal(fmt::format("fp32,{}", entry)), Contains(entry));
  }
}

TEST_CASE("a format that means nothing in a role is refused with one that does") {
  for (const auto& [entry, fix] :
       {std::pair{"residual=mxfp8", "matmul=mxfp8"},
        {"moments=e4m3/block48", "block256"},
        {"accumulate=int8", "accumulate=fp16"},
        {"matmul=h100", "accumulate=h100"},
        {"grads=fp16/promote64", "accumulate=fp16/promote64"},
        {"compute=bf16/hadamard", "matmul=bf16/hadamard"},
        {"matmul.wgrad.grad=mxfp4/hadamard", "matmul.wgrad=mxfp4/hadamard"},
        {"frozen=fp16/block32", "matmul.weight="},
        {"accumulate=v100", "matmul=fp16"},
        {"accumulate=a100,matmul=e4m3/tensor", "only of fp16, bf16, tf32"},
        {"accumulate=h100,matmul.weight=fp16", "no model"},
        {"accumulate=h100,matmul=mxfp8", "cannot scale blocks"},
        {"accumulate=h100/promote24", "multiple of 16"},
        {"matmul=e11m4,accumulate=fp32", "accumulate=fp64"},
        {"accumulate=fp64/zero", "takes no options"},
        {"update=kahn", "kahan"}}) {
    CHECK_THAT(refusal(fmt::format("bf16-mixed,{}", entry)), Contains(fix));
  }
  for (const char* fine : {"fp8,accumulate=h100/promote128", "tf32,accumulate=a100",
                           "bf16-true,update=kahan,moments=int8", "fp32,matmul=e11m4"}) {
    CHECK(refusal(fine) == "accepted");
  }
}

}  // namespace
}  // namespace guardbit
