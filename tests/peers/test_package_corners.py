"""The corners in which a tensor could lose digits or gradients."""

import ctypes
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import guardbit as gb
import numpy as np
import pytest
import torch

UNIT_ROUNDOFF = 2.0**-24


def test_a_sum_down_a_column_is_as_accurate_as_one_along_a_row():
    n = 2_000_000
    tenth = float(np.float32(0.1))
    # At most 64 terms are added in a row, and the rest by halves.
    near = pytest.approx(tenth, rel=(64 + np.log2(n)) * UNIT_ROUNDOFF)
    column = np.full((n, 2), tenth, np.float32)
    assert gb.tensor(column).mean(0).tolist() == [near] * 2
    assert gb.tensor(np.ones((17_825_792, 2), np.float32)).sum(0).tolist() == [17_825_792] * 2

    uses = {
        "broadcast": lambda w: w[0] + np.zeros((n, 2), np.float32),
        "rows": lambda w: w[np.zeros(n, int)],
        "bias": lambda w: gb.linear(np.zeros((n, 1), np.float32), [[0.0], [0.0]], w[0]),
    }
    for name, use in uses.items():
        w = gb.tensor([[0.0, 0.0]], requires_grad=True)
        use(w).backward(column)
        assert (w.grad / n).tolist() == [[near] * 2], name

    logits = np.zeros(n, np.float32)
    logits[0] = 1
    exact = torch.from_numpy(logits).double().softmax(0)[1].item()
    assert gb.tensor(logits).softmax(0)[1].item() == pytest.approx(exact, rel=near.rel)


def test_a_number_or_a_list_is_rounded_once_to_the_format_of_the_work():
    one = gb.tensor([1.0])
    with gb.autocast("fp64"):
        assert [(one * x).item() for x in (0.1, 1e-60, [0.1])] == [0.1, 1e-60, 0.1]
        assert gb.linear([[0.1]], [[1]]).item() == 0.1
    double = gb.tensor([1.0], "fp64")
    assert (
        (double * [0.1]).item()
        == ([0.1] / double).item()
        == gb.cat([[0.1], double])[0].item()
        == 0.1
    )
    with gb.autocast("bf16-mixed"):
        # In fp32 this is a tie, which would go down to the even neighbour.
        assert (one * [1 + 2**-8 + 2**-40]).item() == 1 + 2**-7

    x = gb.tensor([0.4], "fp16", requires_grad=True)
    (x**2).backward([2**-24])
    assert x.grad.item() == 2**-24


def test_no_graph_is_cut_in_silence():
    x = gb.tensor([0.0], requires_grad=True)
    y = x * 2
    with gb.no_grad():
        y += 1
    (y + x).sum().backward()
    assert x.grad.item() == 3

    buffer = np.zeros(1, np.float32)
    for cut in (
        np.exp,
        np.mean,
        lambda t: np.concatenate([t, t]),
        buffer.__iadd__,
        lambda t: t * [t],
    ):
        with pytest.raises(gb.InputError, match="gradient"):
            cut(x)
    assert np.exp(x.detach()).tolist() == [1] and np.isfinite(x).all() and np.allclose(x, [0])
    assert (buffer + x).requires_grad and (np.float64(2) * x).dtype == "fp32"


def test_threads_add_up_one_gradient():
    w = gb.tensor(np.ones(50_000, np.float32), requires_grad=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (w * 1).sum().backward(), range(800)))
    assert set(w.grad.tolist()) == {800}


def draw(queue):
    queue.put(tuple(gb.round([1 + 2**-8] * 64, "bf16/stochastic")))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_draw_their_own_roundings_and_the_same_ones_again():
    def of_three_workers():
        gb.manual_seed(5)
        fork = multiprocessing.get_context("fork")
        queue, drawn = fork.SimpleQueue(), []
        for _ in range(3):
            (worker := fork.Process(target=draw, args=[queue])).start()
            drawn.append(queue.get())
            worker.join()
        return drawn

    first = of_three_workers()
    assert len(set(first)) == 3 and of_three_workers() == first


def test_pythons_protocols_answer_or_refuse():
    x = gb.tensor([[1.0, 2.0], [3.0, 4.0]])
    mistakes = [lambda: sum(gb.tensor(3.0)), lambda: x < "text"]
    mistakes += [
        lambda i=i: x[i] for i in (True, 1.0, np.True_, (0, True), torch.tensor(True), x[0, 0])
    ]
    for mistake in mistakes:
        with pytest.raises(TypeError):
            mistake()
    assert [row.tolist() for row in x] == x.tolist() and x[[-1]].tolist() == [[3, 4]]

    empty, zeros = (np.ones((2, 0), np.float32), np.ones((0, 3), np.float32)), [[0] * 3] * 2
    assert (gb.tensor(empty[0]) @ empty[1]).tolist() == gb.matmul(*empty).tolist() == zeros
    with pytest.raises(MemoryError):
        gb.tensor(np.zeros((2**21, 1), np.float32)) + np.zeros(2**21, np.float32)


def test_what_autocast_cannot_obey_is_refused():
    for role in ("scores=e2m1", "residual=e2m1", "block:Scores = fp16"):
        with pytest.raises(gb.InputError, match="cannot obey"), gb.autocast(f"bf16-mixed,{role}"):
            with gb.scope("block"):
                pass
    with gb.autocast("bf16-mixed,residual=fp32,moments=bf16,update=kahan,scale=none"):
        assert (gb.tensor([0.3]) * 1).dtype == "bf16"

    layer, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2)
    with pytest.raises(gb.InputError, match="Linear"), gb.autocast("fp32,matmul=e2m1"):
        layer(x)
    assert layer(x).shape == (2,)


def test_a_mask_or_a_format_that_is_no_name_is_refused():
    with pytest.raises(gb.InputError, match="mask"):
        gb.round(np.ma.array([1.0, 1e9], mask=[False, True]), "int8")
    assert gb.tensor(1.0).to(torch.bfloat16).dtype == "bf16"
    with pytest.raises(gb.InputError, match="by name"), gb.autocast(np.float16):
        pass
    for format in (round, float, None):
        for use in (
            lambda f: gb.round(1.0, f),
            gb.tensor(1.0).to,
            lambda f: gb.autocast(f).__enter__(),
        ):
            with pytest.raises(gb.InputError, match="by name"):
                use(format)


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    def __array__(self, *_args, **_options):
        raise TypeError("no implicit conversion")


@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        "float16",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
    ],
)
def test_every_code_of_a_narrow_dlpack_array_keeps_its_value(dtype):
    dtype = getattr(torch, dtype)
    codes = torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize])
    x = codes.view(dtype).reshape(16, -1).T
    np.testing.assert_array_equal(gb.tensor(OnlyDLPack(x)).numpy(), x.float().numpy())


def test_dlpack_keeps_float16_and_marks_a_copy():
    assert gb.round(OnlyDLPack(torch.ones(2).half()), "e4m3").dtype == np.float16
    capsule = gb.tensor([1.0]).__dlpack__(max_version=(1, 0), copy=True)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    # In dlpack.h the flags follow the version and two pointers, and IS_COPIED is bit 1.
    assert ctypes.c_uint64.from_address(address + 24).value == 2
