"""guardbit.Tensor, against PyTorch."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import guardbit as gb
import numpy as np
import pytest
import torch
from torch.nn import functional

TORCH = SimpleNamespace(
    linear=functional.linear,
    gelu=lambda x: functional.gelu(x, approximate="tanh"),
    silu=functional.silu,
    cat=torch.cat,
    cross_entropy=lambda x, target: functional.cross_entropy(x, torch.tensor(target)),
    matmul=lambda a, b, start: a @ b + start,
)

# x and y are [3, 4], and positive.
EXPRESSIONS = {
    "arithmetic": lambda lib, x, y: (x + y) * (x - y[0]) / y[:, 1:2],
    "numbers": lambda lib, x, y: (2 - x) * 3 + 0.5 * (1 / y) - 1 + (1 + x / 7) ** 2,
    "elementwise": lambda lib, x, y: (-x).exp() + y.log() * x.sqrt() + (x - y).relu(),
    "activations": lambda lib, x, y: x.sigmoid() * y.tanh() + lib.gelu(x - y) + lib.silu(y),
    "reductions": lambda lib, x, y: x.sum(0) * y.mean(-1, keepdim=True) + x.amax(1).sum(),
    "softmax": lambda lib, x, y: x.softmax(0) * y.log_softmax(-1) + y.mean(),
    "views": lambda lib, x, y: lib.cat([x.T, y.reshape(4, -1)], 1)[1:, -2] * x[-1, :3],
    "rows": lambda lib, x, y: x[np.array([[2, 0], [2, 2]])] * y[1],
    "products": lambda lib, x, y: (x @ y.T) @ lib.linear(x, y, y[:, 0]),
    "start": lambda lib, x, y: lib.matmul(x, y.T, start=y[:, 1:]),
    "loss": lambda lib, x, y: lib.cross_entropy(x * y, [3, -100, 0]),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_values_and_gradients_are_pytorchs(name):
    random = np.random.default_rng(0)
    data = random.uniform(0.5, 2, (2, 3, 4))
    ours = [gb.tensor(x, requires_grad=True) for x in data]
    theirs = [torch.tensor(x, requires_grad=True) for x in data]
    got, expected = EXPRESSIONS[name](gb, *ours), EXPRESSIONS[name](TORCH, *theirs)
    assert got.shape == expected.shape
    dy = np.asarray(random.uniform(0.5, 2, got.shape))
    got.backward(dy)
    expected.backward(torch.tensor(dy))
    # Under a hundred roundings, of numbers below a thousand.
    close = {"rtol": 0, "atol": 100 * 1000 * 2**-53}
    np.testing.assert_allclose(got, expected.detach(), **close)
    for x, y in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(x.grad, y.grad, **close)


def test_a_gradient_is_summed_wide_and_rounded_once():
    x = gb.tensor(1.0, "bf16", requires_grad=True)
    # In either order, a bf16 running sum would lose both ones.
    (x * 1 + x * 256 + x * 1).backward()
    assert (x.grad.dtype, x.grad.item()) == ("bf16", 258)


def test_graphs_are_independent_and_gradients_add_up():
    x = gb.tensor(3.0, requires_grad=True)
    square, double = x * x, x * 2
    square.backward()
    double.backward()
    assert x.grad.item() == 8
    with pytest.raises(gb.InputError, match="before"):
        square.backward()


def test_a_long_graph_runs_backward_and_a_dropped_one_is_freed():
    x = y = gb.tensor(1.0, requires_grad=True)
    for _ in range(5000):
        y = y + x
    y.backward()
    assert x.grad.item() == 5001
    y, leaf = (x * 2).exp(), weakref.ref(x)
    del x
    assert leaf() is not None
    del y
    assert leaf() is None


def test_an_update_keeps_the_format_and_spares_what_was_saved():
    w = gb.tensor([2.0], "bf16", requires_grad=True)
    loss = (w * w).sum()
    with pytest.raises(gb.InputError, match="no_grad"):
        w -= 1
    with gb.no_grad(), gb.autocast("fp32"):
        assert not (w * 2).requires_grad
        w -= gb.tensor([1.001])
    loss.backward()
    assert (w.dtype, w.item(), w.grad.item(), w.requires_grad) == ("bf16", 1, 4, True)


def test_a_recipe_reaches_scopes_by_glob_and_holds_in_backward():
    x = gb.tensor(1.0, requires_grad=True)
    with gb.autocast("fp16-mixed,block.wide:compute=fp32"), gb.scope("block"):
        narrow = x * 70000
        with gb.scope("wide"):
            wide = x * 70000
    assert (narrow.dtype, narrow.item(), wide.item()) == ("fp16", np.inf, 70000)
    assert (x * 70000).item() == 70000
    narrow.backward()
    assert (x.grad.dtype, x.grad.item()) == ("fp32", np.inf)
    with pytest.raises(gb.InputError, match='nearest path is "block"'):
        with gb.autocast("fp32,blok:compute=fp16"), gb.scope("block"):
            pass


def test_each_thread_has_its_own_recipe():
    def squares(dtype):
        with gb.autocast(f"fp32,compute={dtype}"):
            return {(gb.tensor([3.0]) ** 2).dtype for _ in range(200)}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(squares, ["fp16", "bf16"])) == [{"fp16"}, {"bf16"}]


def test_an_observer_sees_both_passes_and_changes_nothing():
    def gradient():
        gb.manual_seed(1)
        x = gb.tensor(np.linspace(0, 1, 64, dtype="f4"), requires_grad=True)
        with gb.autocast("fp32,compute=bf16/stochastic"), gb.scope("layer"):
            x.exp().sum().backward()
        return x.grad.tolist()

    seen = []

    def observer(event):
        assert not (event.outputs[0] * 2).requires_grad
        seen.append((event.phase, event.op, event.scope, event.outputs[0].shape))

    with gb.observe(observer):
        observed = gradient()
    assert observed == gradient()
    assert seen == [
        ("forward", "cast", "layer", (64,)),
        ("forward", "exp", "layer", (64,)),
        ("forward", "sum", "layer", ()),
        ("backward", "sum", "layer", (64,)),
        ("backward", "exp", "layer", (64,)),
        ("backward", "cast", "layer", (64,)),
    ]


def test_rounding_passes_the_gradient_straight_through():
    x = gb.tensor([0.3, 0.7], requires_grad=True)
    y = gb.round(x, "e2m1")
    y.backward([0.1, 3])
    assert (y.dtype, y.tolist()) == ("fp32", [0.5, 0.5])
    assert x.grad.tolist() == [np.float32(0.1), 3]


def test_a_tensor_prints_copies_and_mixes_with_arrays():
    x = gb.tensor([1, 0.3], "bf16", requires_grad=True)
    for same in x, pickle.loads(pickle.dumps(x)), copy.deepcopy(x):
        assert repr(same) == "tensor([1.        , 0.30078125], dtype='bf16', requires_grad=True)"
    assert (np.ones(2, "f4") - x).tolist() == [0, 1 - 0.30078125]
    assert (np.float32(2) * x).dtype == "bf16"
    assert [row.item() for row in x] == [1, 0.30078125]


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda x: x + x.T, "do not broadcast"),
        (lambda x: x.sum(2), "no axis 2"),
        (lambda x: x.sum(2**32), "no axis"),
        (lambda x: x.softmax(-3), "no axis -3"),
        (lambda x: x.reshape(4), "differ in size"),
        (lambda x: x[[2]], "outside a table"),
        (lambda x: x[[2**32]], "32 bits"),
        (lambda x: x[[0.5]], "whole numbers"),
        (lambda x: x.to("mxfp4"), "guardbit.round"),
        (lambda x: x.backward(), r"shape \[2, 3\]"),
        (lambda x: x.detach().sum().backward(), "requires_grad"),
        (lambda x: gb.cat([]), "at least one"),
        (lambda x: gb.cross_entropy(x, [0, 3]), "3"),
        (lambda x: gb.cross_entropy(x, [0.5, 1]), "whole numbers"),
        (lambda x: gb.linear(x, x.T), "does not fit"),
    ],
)
def test_a_mistake_is_an_input_error(mistake, words):
    with pytest.raises(gb.InputError, match=words):
        mistake(gb.tensor(np.ones((2, 3)), requires_grad=True))
