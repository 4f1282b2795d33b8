"""A PyTorch model under a recipe: CUDA's dtypes, Guardbit's products, and nothing left behind."""

import contextlib
import copy
import re
import subprocess
import sys
from pathlib import Path

import guardbit as gb
import ml_dtypes
import numpy as np
import pytest
import torch
from gpu.autocast_calls import dtypes_of_calls
from guardbit.torch._autocast import casts
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch_nets import NETS, Apply, gradient, loss, make, state_of

MIXED = {"fp16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


def error(x, truth):
    return ((x.double() - truth.double()).norm() / truth.double().norm()).item()


def gradient_of(net, batch, block=None):
    net.zero_grad()
    torch.manual_seed(1)
    with block or contextlib.nullcontext():
        loss(net, batch).backward()
    return gradient(net)


@contextlib.contextmanager
def on_a_card(dtype):
    """PyTorch's own autocast for CUDA, on tensors that have no memory."""
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        with casts.autocast_set({"cuda"}, dtype):
            yield


class Dtypes(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.seen.append((func.__name__, result.dtype))
        return result


@pytest.mark.parametrize("kind", NETS)
def test_under_fp32_the_results_are_pytorchs_own(kind):
    net, data = make(kind)
    assert torch.equal(
        gradient_of(net, data[0], gb.autocast("fp32", net)), gradient_of(net, data[0])
    )


def test_the_lists_of_ops_are_those_of_pytorchs_header():
    folders = [Path(torch.__file__).parent / "include", Path(sys.prefix) / "include"]
    header = next(f for folder in folders if (f := folder / "ATen/autocast_mode.h").is_file())
    macros = dict(re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)+.*)", header.read_text()))
    expected = {
        "LOWER_PRECISION_FP": torch.float16,
        "FP32": torch.float32,
        "FP32_SET_OPT_DTYPE": torch.float32,
    }
    half, wide = torch.ones(1).half(), torch.ones(1)
    for macro, dtype in {**expected, "PROMOTE": None}.items():
        names = re.findall(r"\b_\((\w+)", macros[macro])
        assert len(names) > 8
        for name in names:
            assert casts._dtype_for(name, torch.float16, [half]) == (dtype or torch.float16), name
            assert casts._dtype_for(name, torch.float16, [half, wide]) == (
                dtype or torch.float32
            ), name


@pytest.mark.parametrize("recipe", MIXED)
def test_each_op_has_the_dtype_that_cudas_autocast_gives_it(recipe):
    with on_a_card(MIXED[recipe]):
        expected = dtypes_of_calls(MIXED[recipe])
    with gb.autocast(recipe, nn.Identity()):
        assert dtypes_of_calls(MIXED[recipe]) == expected
        with pytest.raises(RuntimeError, match="BCEWithLogitsLoss"):
            F.binary_cross_entropy(torch.rand(2), torch.rand(2))


@pytest.mark.parametrize("recipe", MIXED)
@pytest.mark.parametrize("kind", ["mlp", "vit", "encoder-decoder"])
def test_a_whole_model_has_cudas_dtypes(kind, recipe):
    net, data = make(kind)
    real = net.state_dict()
    with on_a_card(MIXED[recipe]):
        tensors = {name: torch.empty(x.shape, dtype=x.dtype) for name, x in real.items()}
        batch = [torch.empty(x.shape, dtype=x.dtype) for x in data[0]]
        with Dtypes() as expected:
            loss(lambda x: torch.func.functional_call(net, tensors, x, tie_weights=False), batch)
    with gb.autocast(recipe, net), Dtypes() as found:
        loss(net, data[0])
    assert found.seen == expected.seen and len(found.seen) > 10


def test_a_models_own_autocast_is_obeyed():
    def own(x):
        with torch.autocast("cpu", enabled=False):
            wide = x.float() @ x.float().T
        return wide.dtype, (x @ x.T).dtype

    net = Apply(own)
    with gb.autocast("fp16-mixed", net):
        assert net(torch.ones(2, 2)) == (torch.float32, torch.float16)


@pytest.mark.parametrize("recipe", MIXED)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_half_product_is_summed_in_fp32_on_the_engine(recipe, mode):
    torch.manual_seed(0)
    layer, x = nn.Linear(300, 70, bias=False), torch.randn(3, 5, 300)
    with gb.autocast(recipe, layer), mode():
        y = layer(x)
    assert torch.equal(y.float(), gb.matmul(x, layer.weight.T, recipe))


PRODUCTS = [
    "fp32,matmul=fp16,accumulate=a100",
    "fp32,matmul=e4m3/tensor,matmul.grad=e5m2/tensor,accumulate=h100",
    "fp32,accumulate=bf16",
    "bf16-mixed,matmul.wgrad=e2m1/block16",
    "fp16-mixed,matmul=int8",
    "mxfp4",
]


@pytest.mark.parametrize("recipe", PRODUCTS)
@pytest.mark.parametrize("form", ["Linear", "@", "addmm", "einsum", "from the left"])
def test_a_layer_has_the_bits_of_matmul_in_all_three_passes(recipe, form):
    torch.manual_seed(0)
    layer = nn.Linear(96, 64, bias=form in ("Linear", "addmm"))
    w, b = layer.weight, layer.bias
    layer.forward = {
        "Linear": layer.forward,
        "@": lambda x: x @ w.T,
        "addmm": lambda x: torch.addmm(b, x, w.T),
        "einsum": lambda x: torch.einsum("ti,oi->to", x, w),
        "from the left": lambda x: (w @ x.T).T,
    }[form]
    x, dy = torch.randn(32, 96, requires_grad=True), torch.randn(32, 64).bfloat16().half().float()
    with gb.autocast(recipe, layer):
        y = layer(x)
        y.backward(dy.to(y.dtype))
    own_x, own_w = (gb.tensor(t.detach(), requires_grad=True) for t in (x, w))
    own_y = gb.matmul(own_x, own_w.T, recipe, start=None if b is None else b.detach())
    own_y.backward(dy)
    for found, expected in [(y, own_y), (x.grad, own_x.grad), (w.grad, own_w.grad)]:
        assert np.array_equal(found.detach().float().numpy(), expected.detach().numpy())


def test_backward_has_the_bits_of_the_plain_products():
    torch.manual_seed(0)
    recipe, layer = PRODUCTS[0], nn.Linear(96, 64)
    x, dy = torch.randn(32, 96, requires_grad=True), torch.randn(32, 64)
    with gb.autocast(recipe, layer):
        y = layer(x)
    y.backward(dy)  # The layer has kept its recipe.
    assert torch.equal(x.grad, gb.matmul(dy, layer.weight, recipe))
    assert torch.equal(layer.weight.grad, gb.matmul(dy.T, x, recipe))


@pytest.mark.parametrize(
    "conv, shape",
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, dilation=2, padding=3), (2, 4, 11)),
        (lambda: nn.Conv2d(4, 6, (2, 3), groups=2, padding="same", bias=False), (4, 5, 6)),
        (lambda: nn.Conv3d(2, 3, 2, padding=1, padding_mode="reflect"), (1, 2, 3, 4, 3)),
        (
            lambda: nn.ConvTranspose2d(4, 6, 3, 2, 3, output_padding=1, groups=2, dilation=2),
            (2, 4, 4, 5),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_a_convolution_rounds_the_operands_of_all_three_products(conv, shape):
    torch.manual_seed(0)
    conv, x = conv(), torch.randn(shape, requires_grad=True)
    with gb.autocast("fp32,matmul=e4m3", conv):
        y = conv(x)
        y.backward(dy := torch.randn_like(y))

    def rounded(t):
        return t.detach().to(torch.float8_e4m3fn).double()

    exact, exact_x = copy.deepcopy(conv).double(), rounded(x).requires_grad_()
    exact.weight = nn.Parameter(rounded(conv.weight))
    (exact_y := exact(exact_x)).backward(rounded(dy))
    for found, expected in [
        (y, exact_y),
        (x.grad, exact_x.grad),
        (conv.weight.grad, exact.weight.grad),
    ]:
        assert error(found, expected) < 64 * 2**-24  # Sums of under 64 terms, in fp32.


@pytest.mark.parametrize("kind", NETS)
def test_no_layer_escapes_a_recipe(kind):
    net, data = make(kind)
    net.zero_grad()
    # With this format every gradient that reaches a weight's product is zero.
    with gb.autocast("fp32,matmul.wgrad.grad=e2m1", net):
        (1e-4 * loss(net, data[0])).backward()
    for name, p in net.named_parameters():
        if p.ndim > 1 and name not in ("positions", "embedding.weight"):
            assert not p.grad.any(), name


def test_grouped_experts_are_layers():
    torch.manual_seed(0)
    experts, x = nn.Module(), torch.randn(12, 32)
    experts.weight = w = nn.Parameter(torch.randn(3, 32, 16))
    experts.forward = lambda x: torch._grouped_mm(x, w, torch.tensor([4, 4, 12], dtype=torch.int32))
    with gb.autocast(PRODUCTS[0], experts):
        y = experts(x)
    assert torch.equal(
        y, torch.cat([gb.matmul(x[:4], w[0], PRODUCTS[0]), gb.matmul(x[4:], w[2], PRODUCTS[0])])
    )


def test_a_half_tensor_takes_the_result_of_an_fp32_module():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    net.forward = lambda x: (h := net[0](x)).index_add(0, torch.arange(4), net[1](h))
    with gb.autocast("fp16-mixed,1:compute=fp32", net):
        assert net(torch.ones(4, 4)).dtype == torch.float16


def test_frozen_weights_are_quantised_and_trained_ones_are_not():
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(64, 64, False), nn.Linear(64, 64, False)), torch.randn(4, 64)
    with pytest.raises(gb.InputError, match="every weight is trained"), gb.autocast("nf4", net):
        net(x)
    net[0].requires_grad_(False)
    with gb.autocast("fp32,frozen=nf4", net):
        y = net(x)
    assert error(y, net[1](x @ gb.round(net[0].weight, "nf4").T)) < 2 * 64 * 2**-24


@pytest.mark.parametrize(
    "recipe, dtype", [("fp16-true", torch.float16), ("bf16-true", torch.bfloat16)]
)
def test_a_true_recipe_trains_as_the_cast_model_does(recipe, dtype):
    def train(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for x in torch.eye(4):
            optimizer.zero_grad()
            net(x.to(dtype)).square().sum().backward()
            optimizer.step()

    torch.manual_seed(0)
    net = nn.Linear(4, 3, bias=False)
    net.register_parameter("unused", nn.Parameter(unused := torch.randn(5)))
    train(expected := copy.deepcopy(net).to(dtype))
    with gb.autocast(recipe, net):
        train(net)
    assert (
        torch.equal(net.weight, expected.weight.float()) and net.weight.grad.dtype == torch.float32
    )
    assert torch.equal(net.unused, unused)


@pytest.mark.parametrize("preset", ["fp16-mixed", "fp16-true", "bf16-true"])
@pytest.mark.parametrize("kind", NETS)
def test_any_module_can_be_given_fp32(kind, preset):
    net, data = make(kind)
    truth = gradient_of(net, data[0])
    for path, module in list(net.named_modules())[1::2]:
        seen = []
        hook = module.register_forward_hook(lambda *call, seen=seen: seen.append(call[2]))
        with hook:
            found = gradient_of(net, data[0], gb.autocast(f"{preset},{path}:compute=fp32", net))
        assert error(found, truth) < 0.25, path
        assert all(y.dtype == torch.float32 for y in seen if torch.is_tensor(y)), path


@pytest.mark.parametrize("recipe", ["fp16-mixed", "bf16-true,3:compute=fp32", "nvfp4"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_changes_no_bit(recipe, is_reentrant):
    net, data = make("mlp")
    gb.manual_seed(0)
    plain = gradient_of(net, data[0], gb.autocast(recipe, net))
    net.forward = lambda x: checkpoint(net[1:], net[0](x), use_reentrant=is_reentrant)
    gb.manual_seed(0)
    assert torch.equal(gradient_of(net, data[0], gb.autocast(recipe, net)), plain)
    with gb.autocast(recipe, net):
        late = loss(net, data[0])
    with pytest.raises(gb.InputError, match="Call it in the block"):
        late.backward()


@pytest.mark.parametrize("factor", [1e-6, 1e3])
def test_the_loss_scale_keeps_gradients_in_range_unseen(factor):
    net, data = make("mlp")
    truth = factor * (gradient_of(net, data[0]) + gradient_of(net, data[1]))
    net.zero_grad()
    with gb.autocast("fp16-mixed", net):
        for batch in data[:2]:
            (value := factor * loss(net, batch)).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            value.backward()
        found = torch.autograd.grad(
            factor * (loss(net, data[0]) + loss(net, data[1])), [*net.parameters()]
        )
    assert error(gradient(net), truth) < 0.02
    assert error(torch.cat([x.flatten() for x in found]), truth) < 0.02


def test_with_no_scale_or_the_users_own_nothing_is_scaled():
    net, data = make("mlp")
    truth = gradient_of(net, data[0])
    net.zero_grad()
    with gb.autocast("fp16-mixed,scale=none", net):
        (1e-6 * loss(net, data[0])).backward()
    assert error(gradient(net), 1e-6 * truth) > 0.2
    with gb.autocast("fp16-mixed", net):
        torch.amp.GradScaler("cpu", init_scale=2.0**30).scale(loss(net, data[0])).backward()
    assert not gradient(net).isfinite().all()


def test_an_update_in_the_block_is_seen_by_the_next_step():
    layer = nn.Linear(1, 1, bias=False)
    with gb.autocast("bf16-mixed", layer):
        for value in (1.0, 2.0):
            layer.weight.data.fill_(value)
            assert layer(torch.ones(1)).item() == value


@pytest.mark.parametrize("recipe", ["fp16-mixed", "fp16-true,2:compute=fp32", "mxfp4", "fp64"])
@pytest.mark.parametrize("problem", [None, ValueError, KeyboardInterrupt])
def test_all_is_as_it_was_afterwards(recipe, problem):
    def end(x):
        if problem:
            raise problem
        return x

    net, data = make("cnn")
    gradient_of(net.eval(), data[0])
    net[2].append(Apply(end))
    before = state_of(net)
    with contextlib.suppress(ValueError, KeyboardInterrupt), gb.autocast(recipe, net):
        loss(net, data[0])
    assert state_of(net) == before


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def test_what_cannot_work_is_refused_by_name():
    layer, x = nn.Linear(4, 4), torch.ones(4, 4)
    bilinear = nn.Bilinear(4, 4, 4)
    bilinear.forward = lambda x: F.bilinear(x, x, bilinear.weight)
    for net, recipe, words in [
        (torch.compile(layer), "bf16-mixed", "torch.compile"),
        (Apply(torch.compile(lambda x: x + 1)), "bf16-mixed", "torch.compile"),
        (Apply(twice), "bf16-mixed", "tests::twice is a custom kernel"),
        (nn.LazyLinear(4), "bf16-mixed", "lazy"),
        (bilinear, "mxfp4", "bilinear"),
        (layer, "bf16-mixed,scores=fp16", "`scores`"),
        (layer, "bf16-mixed,compute=e4m3", "matmul=e4m3"),
        (layer, "bf16-mixed,head:compute=fp32", "matches no module"),
        (nn.MultiheadAttention(4, 1), "bf16-mixed,out_proj:compute=fp32", "never calls out_proj"),
        ("tiny", "bf16-mixed", "the model is a str"),
    ]:
        with pytest.raises(gb.InputError, match=words), gb.autocast(recipe, net):
            net(x)


def test_a_dtensor_is_refused_and_importing_guardbit_imports_no_torch(tmp_path):
    script = f"""
import sys, guardbit
assert "torch" not in sys.modules
import pytest, torch
from torch.distributed.tensor import distribute_module, init_device_mesh
torch.distributed.init_process_group("gloo", "file://{tmp_path}/ranks", rank=0, world_size=1)
net = distribute_module(torch.nn.Linear(4, 4), init_device_mesh("cpu", (1,)))
with pytest.raises(guardbit.InputError, match="DTensor"), guardbit.autocast("bf16-mixed", net):
    pass
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(gb.__file__).parents[1], check=True)


def test_dtypes_serve_as_formats():
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    for dtype in (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        assert torch.equal(gb.round(x, dtype), x.to(dtype).float())
    for dtype in (np.float16, np.dtype("float16"), ml_dtypes.bfloat16, ml_dtypes.float4_e2m1fn):
        assert np.array_equal(gb.round(x.numpy(), dtype), x.numpy().astype(dtype).astype("f"))
    narrow = x.to(torch.float8_e4m3fn).double()
    assert error(gb.matmul(x, x.T, torch.float8_e4m3fn), narrow @ narrow.T) < 32 * 2**-24


def test_round_and_matmul_join_autograd_when_asked():
    torch.manual_seed(0)
    a, b, start = (torch.randn(shape, requires_grad=True) for shape in [(2, 8, 32), (32, 16), 16])
    assert not gb.round(a, "e4m3").requires_grad
    gb.round(a, "mxfp4", differentiable=True).backward(dy := torch.randn(2, 8, 32))
    assert torch.equal(a.grad, dy)
    a.grad, recipe, dy = None, PRODUCTS[0], torch.randn(2, 8, 16)
    y = gb.matmul(a, b, recipe, start=start, differentiable=True)
    y.backward(dy)
    assert torch.equal(y, gb.matmul(a, b, recipe, start=start))
    assert torch.equal(a.grad, gb.matmul(dy, b.T, recipe))
    assert torch.equal(b.grad.T, gb.matmul(dy.flatten(0, 1).T, a.flatten(0, 1), recipe))
    assert error(start.grad, dy.sum((0, 1))) < 16 * 2**-24
