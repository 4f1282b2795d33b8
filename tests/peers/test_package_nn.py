"""The ops and layers of a user's own model, beside PyTorch's."""

import copy
import gc
import pickle
import tracemalloc

import guardbit as gb
import numpy as np
import pytest
import torch
from guardbit import nn
from own_models import Mlp, are_same, classify, points, seeded, weights
from torch.nn import functional
from transformers import AutoModelForCausalLM

NUMBERS = np.random.default_rng(0)
INDEX, MASK = NUMBERS.integers(3, size=(3, 2, 5)), NUMBERS.random((4, 5)) < 0.7


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_in_fp64(ours, theirs, *shapes):
    arrays = [np.random.default_rng(i).standard_normal(shape) for i, shape in enumerate(shapes)]
    x, twins = ([lib.tensor(a, requires_grad=True) for a in arrays] for lib in (gb, torch))
    y, expected = ours(*x), theirs(*twins)
    dy = np.random.default_rng(9).standard_normal(expected.shape)
    y.backward(dy)
    expected.backward(torch.tensor(dy))
    assert y.shape == expected.shape
    for got, exact in [
        (y, expected.detach()),
        *((a.grad, b.grad) for a, b in zip(x, twins, strict=True)),
    ]:
        np.testing.assert_allclose(got.numpy(), exact, rtol=1e-12, atol=1e-13)


SAME_IN_BOTH = [
    lambda x, _: abs(x) + x.sign() * x.clamp(-0.5, 1) + x.clamp(max=0.2),
    lambda x, _: x**3 + x**-2 + x**0 + x.abs() ** 0.5 + x.abs() ** -1.7 + 2.5**x + (x / 4) ** 65,
    lambda x, _: x.abs() ** x[0],
    lambda x, _: x.topk(2).values + x.topk(2, 0).values.sum(),
    lambda x, index: x.gather(1, index),
    lambda x, index: x.scatter_add(1, index, x[:, :2] * 2),
    lambda x, index: x.index_add(2, index[0, 0], x * x),
    lambda x, index: x[index],
    lambda x, index: x[index[0, 0], index[1, 0], 1:],
    lambda x, _: x[..., None, ::2] * x[-1, 1:2, 2] + x[None, 0, ..., :1].sum(),
    lambda x, _: x[x > 0.3] * x[x[:, 0, 0] <= 0].sum(),
]


@pytest.mark.parametrize("op", SAME_IN_BOTH)
def test_an_op_and_its_gradient(op):
    check_in_fp64(lambda x: op(x, INDEX), lambda x: op(x, torch.tensor(INDEX)), (3, 4, 5))


def test_where_and_the_exact_gelu():
    check_in_fp64(
        lambda x, y: gb.where(x > y, x, y * 2),
        lambda x, y: torch.where(x > y, x, y * 2),
        (3, 1),
        (4,),
    )
    check_in_fp64(
        lambda x: gb.where(MASK, 0.1, x), lambda x: torch.where(torch.tensor(MASK), 0.1, x), (5,)
    )
    check_in_fp64(lambda x: gb.gelu(x, "none"), functional.gelu, (9,))
    edges = gb.tensor([-0.0, np.inf, np.nan], "bf16")
    chosen = gb.where([1, 0, 0], edges, 2)
    assert (chosen.dtype, str(chosen.tolist())) == ("bf16", "[-0.0, 2.0, 2.0]")


def test_choices_and_comparisons_are_numpys():
    x = np.array([[1, 7, 7, -2], [np.nan, 0, np.inf, 1001]], np.float32)
    t = gb.tensor(x)
    with gb.autocast("bf16-mixed"):
        assert t.topk(3).indices.tolist() == [[1, 2, 0], [0, 2, 3]]
        for dim in (None, 0, 1, -1):
            assert t.argmax(dim).tolist() == x.argmax(dim).tolist()
        for op in ("eq", "ne", "lt", "le", "gt", "ge"):
            for other in (7, 1000, x[0], x[::-1]):
                found = getattr(t, f"__{op}__")(other)
                assert found.numpy().tolist() == getattr(x, f"__{op}__")(other).tolist()
    assert t not in (None, "text") and t[0, 0] == 1


def test_powers_at_the_edges_are_numpys():
    x = np.array([0.0, -0.0, 1, -1, 2, -2, 0.25, np.inf, np.nan])
    for exponent in (0, 1, 3, -3, 10, -0.5, 1.5, 101, 1e300):
        with np.errstate(all="ignore"):
            expected = np.power(x, np.full(9, exponent, np.float64))
        roundings = 0 if exponent in (0, 1, 3, -3, 10) else 4
        np.testing.assert_allclose((gb.tensor(x) ** exponent).numpy(), expected, roundings * 2**-53)
    x = np.exp(NUMBERS.uniform(-300, 300, 10_000))
    np.testing.assert_allclose((gb.tensor(x) ** 1.7).numpy(), x**1.7, 8 * 2**-53)


def test_dropout_drops_its_share_and_the_gradient_with_it():
    x = gb.tensor(np.ones(10_000), requires_grad=True)
    y = gb.dropout(x, 0.2)
    y.sum().backward()
    assert (
        set(y.tolist()) == {0, 1.25}
        and y.tolist() == x.grad.tolist() != gb.dropout(x, 0.2).tolist()
    )
    assert (y == 0).mean() == pytest.approx(0.2, abs=4 * 0.004)
    assert nn.Dropout(0.2).eval()(x) is x


@pytest.mark.parametrize("heads", [4, 2])
@pytest.mark.parametrize(
    ("keys", "mask", "is_causal"),
    [(4, None, True), (5, None, True), (5, None, False), (5, MASK, False)],
)
def test_attention(heads, keys, mask, is_causal):
    def theirs(*qkv):
        given = None if mask is None else torch.tensor(mask)
        return functional.scaled_dot_product_attention(
            *qkv, given, is_causal=is_causal, enable_gqa=True
        )

    shapes = (2, 4, 4, 6), (2, heads, keys, 6), (2, heads, keys, 6)
    check_in_fp64(lambda *qkv: gb.attention(*qkv, mask, is_causal=is_causal), theirs, *shapes)


def test_a_learned_mask_gets_its_gradient_and_scores_obey_their_role():
    check_in_fp64(
        gb.attention,
        functional.scaled_dot_product_attention,
        (2, 3, 4),
        (2, 5, 4),
        (2, 5, 7),
        (3, 5),
    )
    x = np.full((1, 3, 4), 200, np.float32)
    for is_causal in (False, True):
        for scores, is_finite in (("fp32", True), ("fp16", False)):
            with gb.autocast(f"fp16-mixed,scores={scores}"):
                assert np.isfinite(gb.attention(x, x, x, is_causal=is_causal)).all() == is_finite


@pytest.mark.parametrize(
    ("kind", "args", "options"),
    [
        ("Linear", (5, 3), {}),
        ("Linear", (5, 3), {"bias": False}),
        ("LayerNorm", (5,), {}),
        ("LayerNorm", ([4, 5],), {"bias": False}),
        ("LayerNorm", (5,), {"elementwise_affine": False}),
        ("RMSNorm", (5, 1e-3), {}),
        ("Embedding", (3, 6), {}),
    ],
)
def test_a_layer_has_pytorchs_names_and_results(kind, args, options):
    ours, theirs = (
        getattr(nn, kind)(*args, **options).to("fp64"),
        getattr(torch.nn, kind)(*args, **options).double(),
    )
    for p in theirs.parameters():
        torch.nn.init.normal_(p)
    ours.load_state_dict(theirs.state_dict())
    if kind == "Embedding":
        check_in_fp64(
            lambda x: x * ours(gb.tensor(INDEX)), lambda x: x * theirs(torch.tensor(INDEX)), (6,)
        )
    else:
        check_in_fp64(ours, theirs, (2, 4, 5))
    for (name, p), (expected, twin) in zip(
        ours.named_parameters(), theirs.named_parameters(), strict=True
    ):
        assert name == expected
        np.testing.assert_allclose(p.grad.numpy(), twin.grad, rtol=1e-12, atol=1e-13)


def test_a_state_is_loaded_whole_or_not_at_all_and_as_a_copy():
    net, arrays = Mlp(), weights(Mlp())
    before, state = weights(net), net.state_dict()
    for spoiled, words in (
        (arrays | {"down.bias": np.ones(5)}, "down.bias"),
        (arrays | {"side": 1}, "side"),
        ({}, "up.weight"),
    ):
        with pytest.raises(gb.InputError, match=words):
            net.load_state_dict(spoiled)
        assert are_same(weights(net), before)
    net.load_state_dict(arrays)
    expected = copy.deepcopy(arrays)
    arrays["up.weight"] += 1
    for same in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert are_same(weights(same), expected)
    assert are_same({name: x.numpy() for name, x in state.items()}, before)


class Cube(gb.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return factor * x.numpy() ** 3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.factor * ctx.saved_tensors[0] ** 2, None


def test_a_function_rounds_once_and_is_diagnosed_like_any_op():
    check_in_fp64(lambda x: Cube.apply(x, 0.3), lambda x: 0.3 * x**3, (7,))
    x = torch.linspace(1, 2, 100).bfloat16()
    ours = gb.tensor(x, requires_grad=True)
    with gb.autocast("bf16-mixed"):
        y = Cube.apply(ours, 0.25)
    y.backward(np.ones(100))
    assert y.tolist() == (x.double() ** 3 / 4).bfloat16().tolist()
    assert ours.grad.tolist() == (0.75 * x.double() ** 2).bfloat16().tolist()

    def loss(net, batch):
        return Cube.apply(net(batch[0]), 1e7).mean()

    found = gb.diagnose(model=seeded(Mlp), loss=loss, data=points(4), precision="fp16-mixed")
    assert (
        found["first_nonfinite"]["op"] == "Cube" and found["first_nonfinite"]["magnitude"] > 65504
    )


@pytest.mark.parametrize(
    ("method", "result", "words"),
    [
        ("forward", None, "Odd.forward gave a NoneType"),
        ("backward", (1, 2, 3), "3 gradients for 2"),
        ("backward", (np.ones(3), None), "Odd: input 0"),
    ],
)
def test_a_function_that_gives_the_wrong_thing_is_named(method, result, words):
    odd = type("Odd", (Cube,), {method: staticmethod(lambda *_: result)})
    with pytest.raises(gb.InputError, match=words):
        odd.apply(gb.tensor([1.0], requires_grad=True), 1).backward()


def own_loop(net, optimizer, recipe, steps):
    for batch in points(steps):
        optimizer.zero_grad()
        with gb.autocast(recipe):
            optimizer.backward(classify(net, batch))
        yield optimizer.step()


def test_the_optimizer_in_ones_own_loop_is_that_of_train():
    ours, trained = seeded(Mlp), seeded(Mlp)
    recipe, flags = (
        "fp32,weights=bf16,update=kahan,moments=bf16",
        {"lr": 0.01, "weight_decay": 0.1, "clip": 0.5},
    )
    assert all(own_loop(ours.to("bf16"), gb.Optimizer(ours, **flags, precision=recipe), recipe, 8))
    job = {"loss": classify, "data": points(8), "no_shuffle": True, "schedule": "constant"}
    gb.train(model=trained, **job, **flags, precision=recipe + ",reduce=bf16")
    for name, x in weights(trained).items():
        np.testing.assert_allclose(weights(ours)[name], x, rtol=2**-7, atol=1e-4)


def test_the_optimizer_is_pytorchs_adamw_and_scales_the_loss():
    start = NUMBERS.standard_normal((4, 3))
    ours, theirs = gb.tensor(start, requires_grad=True), torch.tensor(start, requires_grad=True)
    for x, optimizer in (
        (ours, gb.Optimizer([ours], 0.1, weight_decay=0.2)),
        (theirs, torch.optim.AdamW([theirs], 0.1, weight_decay=0.2)),
    ):
        for _ in range(5):
            optimizer.zero_grad()
            (x**4).sum().backward()
            optimizer.step()
    np.testing.assert_allclose(ours.numpy(), theirs.detach(), rtol=1e-12)

    net = seeded(Mlp)
    optimizer = gb.Optimizer(net, precision="fp16-mixed")
    with gb.autocast("fp16-mixed"):
        optimizer.backward(net(np.full((1, 16), 9.0)).amax())
    before = weights(net)
    assert not optimizer.step() and optimizer.loss_scale == 32768 and are_same(weights(net), before)
    assert any(list(own_loop(net, optimizer, "fp16-mixed", 3))) and net.up.weight.dtype == "fp32"
    with pytest.raises(gb.InputError, match="optimizer.backward"):
        optimizer.step()


def next_token(net, ids):
    logits = net(ids[:-1])
    return gb.cross_entropy(logits, ids[1:])


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2}])
def test_a_loaded_model_is_the_built_in_one(flags):
    net, rows = gb.load("tiny", **flags), NUMBERS.integers(256, size=(3, 17))
    assert net.decode(net.encode("héllo")) == "héllo"
    job = {
        "steps": 3,
        "batch": 1,
        "no_shuffle": True,
        "lr": 0.01,
        "precision": "fp32,*.1.mlp:compute=bf16",
    }
    built_in = gb.train(model="tiny", data=[{"input_ids": row} for row in rows], **job, **flags)
    with gb.autocast(job["precision"]):
        assert next_token(copy.deepcopy(net), rows[0]).item() == pytest.approx(
            built_in["first_loss"], rel=1e-6
        )
    run = gb.train(model=net, loss=next_token, data=rows, **job)
    assert run["loss"] == pytest.approx(built_in["loss"], rel=1e-4)


def test_a_loaded_model_has_transformers_gradients_and_can_be_a_part_of_another():
    run = gb.train(model="tiny", data=[{"input_ids": [1, 2, 3]}], steps=1)
    ours, ids = gb.load(run.out), NUMBERS.integers(256, size=(2, 9))
    theirs = AutoModelForCausalLM.from_pretrained(run.out / "model", dtype=torch.float32)
    ours.load_state_dict(theirs.state_dict())
    (ours(ids) ** 2).mean().backward()
    (theirs(torch.tensor(ids)).logits ** 2).mean().backward()
    for name, p in theirs.named_parameters():
        found = dict(ours.named_parameters())[name].grad.numpy()
        assert np.linalg.norm(found - p.grad.numpy()) < 1e-4 * p.grad.norm()

    class Classifier(nn.Module):
        def __init__(self):
            self.body, self.head = ours, nn.Linear(128, 2)

        def forward(self, ids):
            return self.head(self.body.hidden(ids)[:, -1])

    path = "body.model.layers.2.mlp.up_proj"
    job = {
        "model": Classifier(),
        "loss": lambda net, ids: gb.cross_entropy(net(ids), [0, 1]),
        "data": [ids],
    }
    assert (
        gb.diagnose(**job, precision=f"fp32,{path}:matmul=e2m1/tensor")["sites"][0]["name"] == path
    )
    ours.lm_head = nn.Linear(128, 2)
    with pytest.raises(gb.InputError, match="cannot be replaced"):
        ours(ids)


def test_memory_is_shared_only_when_asked():
    for array in (
        np.ones((3, 4), np.float32).T,
        np.ones(4, np.float16),
        torch.ones(2, 3).bfloat16()[:, 1:],
    ):
        copied, borrowed = gb.tensor(array), gb.tensor(array, copy=False)
        array *= 2
        del array
        gc.collect()
        assert (copied == 1).all() and (borrowed == 2).all() and borrowed.dtype == copied.dtype
    for array, dtype in (
        ([1.0], None),
        (np.ones(2, int), None),
        (np.ones(2)[::-1], None),
        (np.ones(2), "fp32"),
    ):
        with pytest.raises(gb.InputError):
            gb.tensor(array, dtype, copy=False)

    x, w = np.ones((2, 3), np.float32), gb.tensor(np.ones((3, 1), np.float32), requires_grad=True)
    same, y = (
        gb.round(x, "fp32"),
        gb.matmul(gb.tensor(np.ones((1, 2), np.float32)) @ x, w, start=x[:1, :1]),
    )
    x *= 5
    y.backward()
    assert (same == 1).all() and (w.grad == 2).all()


def test_matmul_reads_a_transposed_array_in_place():
    x, w = (
        NUMBERS.standard_normal((2, 512), np.float32),
        NUMBERS.standard_normal((512, 512), np.float32),
    )
    for weight in (w, w.T):
        tracemalloc.start()
        found = gb.matmul(x, weight)
        assert tracemalloc.get_traced_memory()[1] < w.nbytes / 4
        tracemalloc.stop()
        assert np.array_equal(found, (gb.tensor(x) @ gb.tensor(weight)).numpy())


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 8), ("nf4", 4), ("mxfp4", 4)])
def test_a_quantised_tensor_keeps_its_codes(dtype, bits):
    w, x = NUMBERS.standard_normal((2, 64, 256), np.float32)
    held = gb.tensor(w, dtype)
    assert w.size * bits / 8 < held.nbytes < w.size * (bits + 1) / 8
    assert np.array_equal(held.numpy(), gb.round(w, dtype)) and held.T.shape == (256, 64)
    np.testing.assert_allclose(
        gb.linear(x, held).numpy(), x.astype("f8") @ held.numpy().T, atol=256 * 2**-20
    )
    assert np.array_equal(pickle.loads(pickle.dumps(held)).numpy(), held.numpy())
    with pytest.raises(gb.InputError, match="floats"):
        gb.tensor(w, dtype, requires_grad=True)
