"""Quantised checkpoints mean what they do to compressed-tensors, in both directions."""

import copy
import json
import shutil

import guardbit as gb
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

IDS = torch.randint(96, (1, 24), generator=torch.Generator().manual_seed(0))
RECIPES = {torch.float32: "fp32", torch.bfloat16: "bf16-mixed", torch.float16: "fp16-mixed"}
UP = "model.layers.0.mlp.up_proj"


def make_model(dtype=torch.bfloat16, family="llama", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    ids = {"vocab_size": 96, "bos_token_id": None, "eos_token_id": None}
    settings = {**sizes, **ids, "num_attention_heads": 2, "initializer_range": 0.1, **settings}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings), dtype=dtype)


def preset(name, targets=("Linear",), **changes):
    """A group of the library's, with other settings for its weights."""
    group = preset_name_to_scheme(name, list(targets)).model_dump(exclude_none=True)
    return {**group, "weights": {**group["weights"], **changes}}


def weights_only(name, **changes):
    return {**preset(name, **changes), "input_activations": None}


def calibrate(module):
    """Gives a layer the library's scales for the least and largest value of each block."""
    args, weight = module.quantization_scheme.weights, module.weight.data
    height, width = {"tensor": weight.shape, "block": args.block_structure}.get(
        args.strategy, (1, args.group_size or weight.shape[1])
    )
    padding = (0, -weight.shape[1] % width, 0, -weight.shape[0] % height)
    blocks = torch.nn.functional.pad(weight, padding).unflatten(1, (-1, width))
    blocks = blocks.unflatten(0, (-1, height))
    outer = None
    if args.strategy == "tensor_group":
        outer = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, outer)
    for stored, value in zip((module.weight_scale, module.weight_zero_point), found, strict=True):
        stored.data = value.reshape(stored.shape).to(stored.dtype)
    for name in {"input_scale", "input_global_scale"} & dict(module.named_parameters()).keys():
        getattr(module, name).data.fill_(1)


def compress(model, folder, *groups, ignore=("lm_head",), **saving):
    model = copy.deepcopy(model)
    named = {f"group_{i}": group for i, group in enumerate(groups)}
    config = QuantizationConfig(config_groups=named, ignore=list(ignore))
    apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    # The library spells out the layers that it found, and the patterns are what is tested here.
    edit(folder, lambda stored: stored.update(ignore=list(ignore)))
    if len(groups) > 1:
        edit(
            folder, lambda stored: stored.update(config_groups=config.model_dump()["config_groups"])
        )
    return folder


def edit(folder, change):
    stored = json.loads((folder / "config.json").read_text())
    change(stored["quantization_config"])
    (folder / "config.json").write_text(json.dumps(stored))


def load(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    # The first pass decompresses the weights.
    model(IDS)
    return model


def decompress(folder, model, out):
    """A plain copy of `model`, with the weights that transformers makes of the folder."""
    weights = load(folder).state_dict()
    plain = copy.deepcopy(model)
    plain.load_state_dict({name: weights[name] for name in plain.state_dict()})
    plain.save_pretrained(out)
    return out


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    path.write_text(json.dumps({"input_ids": IDS[0].tolist()}))
    return ["--data", path]


def assert_same_weights(guardbit, data, folder, model):
    """The predictions have the same bits as those of the weights that the library decompresses."""
    plain = decompress(folder, model, folder.parent / "plain")
    recipe = RECIPES[model.dtype]
    flags = ["--precision", recipe, "--reference", recipe, "--reference-model", plain]
    assert guardbit("eval", "--model", folder, *data, *flags)["kl"] == 0


def refusal(guardbit, *arguments):
    result = guardbit.run(*arguments)
    assert result.returncode == 2, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("group", "dtype"),
    [
        (weights_only("FP8"), torch.float16),
        (weights_only("FP8_DYNAMIC"), torch.bfloat16),
        (weights_only("FP8_BLOCK", block_structure=[96, 96]), torch.float32),
        ({**weights_only("W8A8"), "format": "int-quantized"}, torch.float32),
        ({**weights_only("W4A16_ASYM"), "format": "int-quantized"}, torch.bfloat16),
        (preset("W8A16"), torch.float16),
        (preset("W4A16", actorder="weight"), torch.bfloat16),
        (preset("W4A16_ASYM", group_size=32), torch.float32),
        (weights_only("W8A8", symmetric=False), torch.bfloat16),
        (preset("W3A16", symmetric=False), torch.bfloat16),
        (preset("NVFP4A16"), torch.bfloat16),
        (preset("MXFP4A16"), torch.bfloat16),
        (preset("MXFP8A16"), torch.bfloat16),
    ],
)
def test_what_the_library_writes_has_its_weights_here(guardbit, data, tmp_path, group, dtype):
    model = make_model(dtype)
    assert_same_weights(guardbit, data, compress(model, tmp_path / "model", group), model)


def test_each_layer_takes_the_closest_target_in_any_shard(guardbit, data, tmp_path):
    groups = [
        weights_only("FP8_DYNAMIC", targets=["Linear", "Embedding"]),
        preset("NVFP4A16", [r"re:.*\.mlp\."]),
        preset("W4A16_ASYM", [UP]),
    ]
    ignore = ["re:.*1.self_attn", "model.layers.0.self_attn.k_proj"]
    model = make_model()
    folder = compress(model, tmp_path / "model", *groups, ignore=ignore, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_same_weights(guardbit, data, folder, model)


@pytest.mark.parametrize(
    "groups",
    [
        [preset("FP8_DYNAMIC")],
        [preset("FP8_BLOCK", ["re:.*mlp"]), preset("W4AFP8", ["re:.*0.self_attn.[qv]"])],
    ],
)
def test_dynamic_activations_are_rounded_as_the_library_does(guardbit, data, tmp_path, groups):
    folder = compress(make_model(torch.float32), tmp_path, *groups)
    expected = load(folder)(IDS, labels=IDS).loss.item()
    flags = ["eval", "--model", folder, *data, "--precision"]
    assert guardbit(*flags, "fp32")["loss"] == pytest.approx(expected, rel=1e-5)
    unrounded = guardbit(*flags, "fp32,matmul.forward.input=fp32")["loss"]
    assert unrounded != pytest.approx(expected, rel=1e-4)
    assert "matmul.forward.input=e4m3/" in guardbit.run(*flags, "fp32").stderr


def test_a_run_on_quantised_activations_resumes_by_its_own_command(guardbit, data, tmp_path):
    folder = compress(make_model(), tmp_path / "model", preset("FP8_DYNAMIC"))
    flags = ["train", "--model", folder, *data, "--lora-rank", 2, "--out", tmp_path / "run"]
    guardbit(*flags, "--precision", "fp32,scores=bf16", "--steps", 1)
    flags += ["--resume", "--steps", 2, "--precision"]
    assert "--precision" in refusal(guardbit, *flags, "fp32")
    assert guardbit(*flags, "fp32,scores=bf16")["steps"] == 2


def test_a_module_has_the_dequantised_weights_and_cannot_drop_activations(guardbit, tmp_path):
    model = make_model(torch.float32)
    folder = compress(model, tmp_path / "both", preset("FP8_DYNAMIC"))
    with pytest.raises(gb.InputError, match="input_activations.*guardbit.merge"):
        gb.load(folder)
    guardbit("merge", "--model", folder, "--dtype", "fp32", "--out", tmp_path / "plain")
    alone = compress(make_model(torch.float32), tmp_path / "alone", weights_only("FP8_DYNAMIC"))
    weights = [gb.load(f).state_dict()[f"{UP}.weight"].numpy() for f in (tmp_path / "plain", alone)]
    assert (weights[0] == weights[1]).all() and len(set(weights[0][0])) < 256


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("FP8", "e4m3/tensor"), ("W8A8", "int8/row"), ("NVFP4", "nvfp4"), ("MXFP4", "mxfp4")],
)
def test_other_activations_need_a_recipe_that_names_them(guardbit, data, tmp_path, name, nearest):
    flags = ["eval", "--model", compress(make_model(), tmp_path, preset(name)), *data]
    recipe = f"bf16-mixed,matmul.forward.input={nearest}"
    message = refusal(guardbit, *flags)
    assert "input_activations" in message and recipe in message
    assert guardbit(*flags, "--precision", recipe)["tokens"] == IDS.numel() - 1


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    groups = preset("W4A16_ASYM"), weights_only("FP8", targets=["re:.*q_proj"])
    nvfp4 = preset("NVFP4A16", ["re:.*k_proj"])
    return compress(make_model(), tmp_path_factory.mktemp("checkpoint"), *groups, nvfp4)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("kv_cache_scheme", {"num_bits": 8, "type": "float", "strategy": "tensor"}),
        ("transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        ("sparsity_config", {"format": "sparse-24-bitmask"}),
        ("format", "marlin-24"),
        ("config_groups", {}),
        ("ignore", ["re:("]),
        ("config_groups.group_0.output_activations", {"num_bits": 8}),
        ("config_groups.group_0.weights", None),
        ("config_groups.group_0.weights.actorder", "group"),
        ("config_groups.group_0.weights.type", "codebook"),
        ("config_groups.group_0.weights.num_bits", 16),
        ("config_groups.group_0.weights.dynamic", True),
        ("config_groups.group_0.weights.sub_block_structure", [1, 32]),
    ],
)
def test_a_field_that_is_not_obeyed_is_refused(guardbit, data, checkpoint, tmp_path, path, value):
    *parents, key = path.split(".")

    def change(stored):
        for parent in parents:
            stored = stored[parent]
        stored[key] = value

    edit(shutil.copytree(checkpoint, tmp_path / "model"), change)
    assert f'"{key}"' in refusal(guardbit, "eval", "--model", tmp_path / "model", *data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (f"{UP}.weight_scale", lambda x: -x),
        (f"{UP}.weight_scale", lambda x: x / 0),
        (f"{UP}.weight_scale", lambda x: x[1:]),
        (f"{UP}.weight_zero_point", lambda x: None),
        (f"{UP}.weight_packed", lambda x: x.float()),
        (f"{UP}.weight_shape", lambda x: x - 1),
        (f"{UP}.weight_g_idx", lambda x: torch.zeros(128, dtype=torch.int32)),
        (f"{UP}.input_scale", lambda x: torch.ones(1)),
        ("model.layers.0.self_attn.q_proj.weight", lambda x: (x.float() * torch.nan).to(x.dtype)),
        ("model.layers.0.self_attn.k_proj.weight_scale", lambda x: (-x.float()).to(x.dtype)),
        ("model.layers.0.self_attn.k_proj.weight_global_scale", lambda x: x * 0),
    ],
)
def test_a_damaged_tensor_is_refused(guardbit, data, checkpoint, tmp_path, name, damage):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    tensors = load_file(checkpoint / "model.safetensors")
    tensors[name] = damage(tensors.get(name))
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    assert f'"{name}"' in refusal(guardbit, "eval", "--model", folder, *data)


@pytest.mark.parametrize(
    ("format", "dtype", "family"),
    [
        ("e4m3/tensor", torch.float32, "llama"),
        ("e4m3/row", torch.bfloat16, "gpt_neox"),
        ("e4m3/block96x96", torch.float16, "llama"),
        ("int8", torch.bfloat16, "llama"),
        ("int8/tensor/zeropoint", torch.float32, "llama"),
        ("int4/block128/mse", torch.float16, "llama"),
        ("int4/block32/zeropoint", torch.bfloat16, "llama"),
        ("int3/row/zeropoint/bf16", torch.float32, "llama"),
        ("nvfp4", torch.bfloat16, "llama"),
        ("nvfp4/4over6", torch.bfloat16, "llama"),
        ("mxfp4", torch.bfloat16, "llama"),
        ("mxfp8/ceil", torch.bfloat16, "llama"),
    ],
)
def test_what_merge_writes_loads_in_transformers(guardbit, data, tmp_path, format, dtype, family):
    # An odd width leaves the last word of zero points part empty, and later tensors unaligned.
    odd = {"intermediate_size": 101} if "block" not in format and format[0] in "ei" else {}
    model = make_model(dtype, family, tie_word_embeddings=family == "llama", **odd)
    model.save_pretrained(tmp_path / "base")
    name = RECIPES[dtype][:4]
    base = ["--model", tmp_path / "base"]
    guardbit("merge", *base, "--quantise", format, "--dtype", name, "--out", tmp_path / "out")
    assert_same_weights(guardbit, data, tmp_path / "out", model)

    # They are also the weights that the same format gives as a recipe. NVFP4's outer scale moves by
    # some units in fp32's last place, and a divergence goes with the square of that.
    scales = f"/{name}" if format[0] in "ei" and not format.endswith("bf16") else ""
    flags = ["--precision", f"fp32,frozen={format}{scales}", "--reference-model", tmp_path / "out"]
    bound = (100 * torch.finfo(torch.float32).eps) ** 2 if "nvfp4" in format else 0
    assert abs(guardbit("eval", *base, *data, *flags)["kl"]) <= bound


def test_the_divergence_from_another_model_is_pytorchs(guardbit, data, tmp_path):
    model = make_model(torch.float32)
    model.save_pretrained(tmp_path / "base")
    folder = compress(model, tmp_path / "model", preset("W4A16"))
    p, q = (m(IDS).logits[0, :-1].double().log_softmax(-1) for m in (model, load(folder)))
    flags = ["--precision", "fp32", "--reference-model", tmp_path / "base"]
    found = guardbit("eval", "--model", folder, *data, *flags)
    assert found["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-4)
