"""guardbit.round and guardbit.matmul, on other libraries' arrays."""

import multiprocessing
import signal
import threading

import guardbit as gb
import ml_dtypes
import numpy as np
import pytest
import torch


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def whole(*shape, seed=0):
    """Small integers, whose products and sums no format here rounds."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.dtype(">f4")]
)
def test_a_numpy_array_comes_back_in_its_dtype(dtype):
    x = normal(3, 5).astype(dtype)
    got = gb.round(x, "e4m3")
    assert type(got) is np.ndarray and got.dtype == dtype and got.flags.writeable
    assert np.array_equal(got, x.astype("f4").astype(ml_dtypes.float8_e4m3fn).astype(dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_torch_tensor_comes_back_in_its_dtype(dtype):
    x = torch.nn.Parameter(torch.from_numpy(normal(3, 5)).to(dtype))
    got = gb.round(x.T, "e5m2")
    assert type(got) is torch.Tensor and got.dtype == dtype
    assert torch.equal(got, x.T.to(torch.float8_e5m2).to(dtype))


def test_numbers_and_lists_stay_what_they_are():
    assert gb.round(0.3, "e4m3") == 0.3125 and type(gb.round(0.3, "e4m3")) is float
    assert gb.round([[1, 257]], "bf16") == [[1, 256]]
    assert type(gb.round(np.float32(0.3), "e4m3")) is np.float32
    assert gb.round(np.array(0.3), "e4m3").shape == ()
    assert gb.round(np.empty((0, 3)), "mxfp4").shape == (0, 3)
    assert gb.round(np.array([257, 259]), "bf16").tolist() == [256, 260]


def test_a_dtype_that_lacks_the_result_is_widened():
    got = gb.round(np.array([65504], np.float16), "bf16")
    assert got.dtype == np.float32 and got[0] == 65536
    assert gb.round(np.ones(2, ml_dtypes.float8_e5m2), "e4m3").dtype == np.float32
    assert gb.round(torch.ones(2).to(torch.float8_e5m2), "e4m3").dtype == torch.float32


def test_a_double_is_rounded_once():
    above_a_tie = 1 + 2**-8 + 2**-40
    assert gb.round(above_a_tie, "bf16") == 1 + 2**-7
    assert gb.tensor([above_a_tie], "bf16").item() == 1 + 2**-7


def test_any_layout_gives_the_same_values_and_is_left_alone():
    x = normal(64, 96)
    for view in x.T, x[::-2, ::3], np.broadcast_to(x[0], (4, 96)):
        assert np.array_equal(gb.round(view, "mxfp4"), gb.round(view.copy(), "mxfp4"))
    gb.round(x, "fp32")[:] = 0
    assert np.array_equal(x, normal(64, 96))


def test_dlpack_and_buffers_pass_both_ways():
    class OnlyDlpack:
        __dlpack__, __dlpack_device__ = np.arange(3.0).__dlpack__, np.arange(3.0).__dlpack_device__

    assert gb.tensor(OnlyDlpack()).tolist() == [0, 1, 2]
    assert gb.tensor(memoryview(np.arange(3.0))).dtype == "fp64"
    for name, dtype in ("bf16", torch.bfloat16), ("fp16", torch.half), ("fp64", torch.double):
        x = torch.from_numpy(normal(2, 3)).to(dtype)
        ours = gb.tensor(x)
        back = torch.from_dlpack(ours.T)
        assert ours.dtype == name and back.dtype == dtype and torch.equal(back, x.T)
    assert np.from_dlpack(gb.tensor([0.3], "e4m3")).tolist() == [0.3125]


@pytest.mark.parametrize("data", [np.ones(2, complex), ["1"], None])
def test_what_is_not_real_numbers_is_refused(data):
    with pytest.raises(gb.InputError, match="real numbers"):
        gb.round(data, "bf16")


def test_stochastic_rounding_is_fresh_unless_seeded():
    x = np.full(1000, 1 + 2**-9, np.float32)

    def draw(**seed):
        return gb.round(x, "bf16/stochastic", **seed).tobytes()

    assert draw() != draw()
    assert draw(seed=1) == draw(seed=1) != draw(seed=1 + 2**32)
    gb.manual_seed(5)
    first = draw()
    gb.manual_seed(5)
    assert draw() == first


@pytest.mark.parametrize(
    "a, b",
    [
        ((4,), (4,)),
        ((4,), (4, 3)),
        ((2, 4), (4,)),
        ((2, 4), (4, 3)),
        ((5, 2, 4), (4, 3)),
        ((4,), (5, 4, 3)),
        ((5, 1, 2, 4), (6, 4, 3)),
    ],
)
def test_matmul_has_numpys_shapes(a, b):
    a, b = whole(*a), whole(*b, seed=1)
    start = whole(*np.shape(a @ b), seed=2)
    assert np.array_equal(gb.matmul(a, b, "bf16-mixed"), a @ b)
    assert np.array_equal(gb.matmul(a, b, "bf16-mixed", start=start), a @ b + start)
    assert np.array_equal(gb.matmul(a, b, start=2), a @ b + 2)


def test_matmul_follows_a_linear_layers_roles():
    a, b = normal(5, 64), normal(64, 7, seed=1)

    def exact(a, b):
        return a.astype(float) @ b.astype(float)

    # Scales lie along the summed axis, and a weight's row is an output feature.
    for recipe, x, w in [
        ("fp32,matmul.forward.input=e4m3", gb.round(a, "e4m3"), b),
        ("fp32,matmul=mxfp4", gb.round(a, "mxfp4"), gb.round(b.T, "mxfp4").T),
        ("fp32,frozen=int8", a, gb.round(b.T, "int8").T),
        ("fp32,frozen=nf4", a, gb.round(b.T, "nf4").T),
    ]:
        error = abs(gb.matmul(a, b, precision=recipe) - exact(x, w))
        assert (error <= 65 * 2**-24 * exact(abs(x), abs(w))).all(), recipe
    got = gb.matmul(torch.from_numpy(a).bfloat16(), torch.from_numpy(b), precision="bf16-mixed")
    assert got.dtype == torch.bfloat16


def test_the_sum_begins_at_start():
    ones = np.ones(8, np.float32)
    # From 2048 on, fp16 has no odd numbers, so each 1 is lost. Added last, 2048 would give 2056.
    assert gb.matmul(ones, ones, "fp32,accumulate=fp16", start=2048) == 2048
    assert gb.matmul(ones, ones, "fp32", start=2048) == 2056


@pytest.mark.parametrize(
    "precision, shape, words",
    [
        ("fp32", (4, 2), r"\[2, 3\] x \[4, 2\]"),
        ("fp61", (3, 2), "fp61"),
        ("fp32,accumulate=v100", (3, 2), "matmul=fp16"),
        ("fp64,accumulate=fp32", (3, 2), "accumulate=fp64"),
        ("fp64,matmul=fp16,accumulate=v100", (3, 2), "fp64"),
        ("fp32,mlp:matmul=fp16", (3, 2), "matches no module"),
    ],
)
def test_matmul_refuses_with_the_reason(precision, shape, words):
    with pytest.raises(gb.InputError, match=words):
        gb.matmul(np.ones((2, 3)), np.ones(shape), precision)


def test_a_long_product_lets_threads_run_and_answers_ctrl_c():
    """The signal comes from another thread, which can run only if the call lets go of the GIL."""
    a = gb.tensor(np.ones((4096, 4096), np.float16))
    finished = []
    with pytest.raises(KeyboardInterrupt), gb.autocast("fp16-mixed,accumulate=v100"):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        with gb.observe(finished.append):
            a @ a
    assert not finished
    assert gb.matmul(whole(300, 300), np.eye(300)).tolist() == whole(300, 300).tolist()


def rounded_sum(x):
    return gb.round(x, "bf16").sum()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_worker_can_round():
    x = normal(1 << 20)
    expected = rounded_sum(x)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map_async(rounded_sum, [x] * 3).get(300) == [expected] * 3
