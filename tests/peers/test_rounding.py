"""Rounding against ml_dtypes, gfloat, torchao and bitsandbytes."""

import gfloat
import guardbit as gb
import ml_dtypes
import numpy as np
import pytest
import torch

pytestmark = pytest.mark.usefixtures("hidden_oracles")

ML_DTYPES = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e5m2": ml_dtypes.float8_e5m2,
    "e5m2/fnuz": ml_dtypes.float8_e5m2fnuz,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e4m3/ieee": ml_dtypes.float8_e4m3,
    "e4m3/fnuz": ml_dtypes.float8_e4m3fnuz,
    "e4m3/fnuz/bias11": ml_dtypes.float8_e4m3b11fnuz,
    "e3m4": ml_dtypes.float8_e3m4,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))


def around(low, high, dtype):
    """The lower values, the ties above them, and the neighbours of both, with each sign."""
    with np.errstate(over="ignore"):
        points = np.concatenate([low, low / 2 + high / 2, high[-1:], [np.inf]]).astype(dtype)
        points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    return np.concatenate([points, -points])


def every_code(dtype):
    bits = ml_dtypes.finfo(dtype).bits
    codes = np.arange(2**bits, dtype=np.uint16 if bits > 8 else np.uint8)
    with np.errstate(invalid="ignore"):
        return codes, codes.view(dtype).astype(np.float64)


@pytest.mark.parametrize("name", ML_DTYPES)
def test_codes_ties_and_their_neighbours_match_ml_dtypes(name):
    values = every_code(ML_DTYPES[name])[1]
    steps = np.unique(np.abs(values[np.isfinite(values)]))
    x = around(steps, np.append(steps[1:], 2 * steps[-1] - steps[-2]), np.float32)
    with np.errstate(over="ignore"):
        expected = x.astype(ML_DTYPES[name]).astype(np.float32)
    assert_same(gb.round(x, name), expected)


@pytest.mark.parametrize("name", [name for name in ML_DTYPES if name.startswith("e")])
def test_the_command_shows_ml_dtypes_bits(guardbit, name):
    codes, values = every_code(ML_DTYPES[name])
    numbers = ~np.isnan(values)
    shown = guardbit("formats", name, "--round", *values[numbers])["formats"][0]["codes"]
    assert [int(bits.replace(" ", ""), 2) for bits in shown] == codes[numbers].tolist()


@pytest.mark.parametrize("name", [n for n in dir(ml_dtypes) if n.startswith(("float", "bfloat"))])
def test_each_name_of_ml_dtypes_means_what_it_means_there(guardbit, name):
    dtype = getattr(ml_dtypes, name)
    steps = np.unique(np.abs(every_code(dtype)[1]))
    steps = steps[np.isfinite(steps)]
    x = np.append(around(steps, np.append(steps[1:], 2 * steps[-1] - steps[-2]), np.float32), 0)
    # ml_dtypes rounds up all that lies between e8m0's two least values, not just the nearer half.
    x = x[(x <= 2.0**-127) | (x >= 1.5 * 2.0**-127)].astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = x.astype(dtype).astype(np.float32)
    for spelling in (name, f"torch.{name}".upper()):
        assert_same(gb.round(x, spelling), expected)
        assert_same(gb.round(x.astype(np.float64), spelling), expected)
    assert guardbit("formats", name)["formats"][0]["bits"] == ml_dtypes.finfo(dtype).bits


def test_e8m0_has_no_sign_zero_or_infinity(guardbit):
    given = [0, -2, 2.0**-127, 3, 2.0**127, np.inf]
    assert_same(
        np.array(gb.round(given, "e8m0")),
        np.array([np.nan, np.nan, 2.0**-127, 4, 2.0**127, np.nan]),
    )
    codes = guardbit("formats", "e8m0", "--round", *given)["formats"][0]["codes"]
    assert [int(code, 2) for code in codes] == [255, 255, 0, 129, 254, 255]


def test_every_kind_of_input_is_rounded_once(guardbit):
    # Just above a tie of bf16. The nearest float64 is that tie, which rounds down.
    whole, above = 2**60 + 2**52 + 1, 2.0**60 + 2.0**53
    for given in [
        whole,
        [whole, 0.5],
        np.array([whole]),
        np.uint64(whole),
        torch.tensor([whole]),
        np.longdouble(whole),
    ]:
        assert np.ravel(gb.round(given, "bf16"))[0] == above
    assert gb.tensor([whole], "bf16").item() == above
    assert gb.round(whole, "fp64") == float(whole)
    assert guardbit("formats", "bf16", "--round", whole, "1.00390625000000000001")["values"] == [
        above,
        1.0078125,
    ]


@pytest.mark.parametrize("exponent", range(2, 12))
def test_every_other_format_matches_gfloat(exponent):
    """Up to 16 bits every code; above, the codes at each end of a binade and a seeded sample."""
    for fraction in range(32 - exponent):
        info = gfloat.FormatInfo(
            f"e{exponent}m{fraction}",
            k=1 + exponent + fraction,
            precision=fraction + 1,
            bias=2 ** (exponent - 1) - 1,
            is_signed=True,
            domain=gfloat.Domain.Extended,
            has_nz=True,
            num_high_nans=2**fraction - 1,
            has_subnormals=True,
            is_twos_complement=False,
        )
        finite = (2**exponent - 1) << fraction
        if info.k <= 16:
            codes = np.arange(finite)
        else:
            edges = np.add.outer(np.arange(2**exponent) << fraction, np.arange(-2, 2)).ravel()
            sample = np.random.default_rng(fraction).integers(finite, size=4096)
            codes = np.unique(np.clip(np.concatenate([edges, sample]), 0, finite - 1))
        low, high = gfloat.decode_ndarray(info, codes), gfloat.decode_ndarray(info, codes + 1)
        high[-1] = min(float(low[-1]) * (1 + 1 / (2 ** (fraction + 1) - 1)), np.finfo(float).max)
        for dtype in [np.float64] + [np.float32] * (exponent <= 8 and fraction <= 23):
            x = around(low, high, dtype)
            for option, mode, saturate in [
                ("nearest", gfloat.RoundMode.TiesToEven, False),
                ("zero", gfloat.RoundMode.TowardZero, False),
                ("saturate", gfloat.RoundMode.TiesToEven, True),
            ]:
                with np.errstate(over="ignore"):
                    expected = gfloat.round_ndarray(info, x.astype(np.float64), mode, saturate)
                assert_same(gb.round(x, f"{info.name}/ieee/{option}"), expected)


def weights(spread):
    """Blocks whose sizes differ by up to 2^spread, and one of zeros."""
    generator = torch.Generator().manual_seed(0)
    sizes = 2 ** (spread * (torch.rand(64, 8, 1, generator=generator) - 0.5))
    x = (torch.randn(64, 8, 64, generator=generator) * sizes).reshape(64, 512)
    x[3, :64] = 0
    return x


@pytest.mark.parametrize("rule", ["floor", "ceil"])
@pytest.mark.parametrize(
    ("name", "element"),
    [
        ("mxfp8", torch.float8_e4m3fn),
        ("e5m2/block32", torch.float8_e5m2),
        ("mxfp6", "fp6_e2m3"),
        ("e3m2/block32", "fp6_e3m2"),
        ("mxfp4", torch.float4_e2m1fn_x2),
    ],
)
def test_mx_blocks_match_torchao(name, element, rule):
    from torchao.prototype.mx_formats import mx_tensor

    # In bf16, many values are ties.
    for x in (weights(160), weights(160).bfloat16().float()):
        mode = mx_tensor.ScaleCalculationMode["FLOOR" if rule == "floor" else "RCEIL"]
        scales, codes = mx_tensor.to_mx(x, element, 32, mode)
        expected = mx_tensor.to_dtype(codes, scales, element, 32, torch.float32)
        assert torch.equal(gb.round(x, f"{name}/{rule}"), expected)


def test_nvfp4_blocks_match_torchao():
    from torchao.prototype.mx_formats import nvfp4_tensor

    x = weights(10)
    outer = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    expected = nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer)
    assert torch.equal(gb.round(x, "nvfp4"), expected.dequantize(torch.float32))


def test_nf4_blocks_match_bitsandbytes():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    x = weights(20)
    expected = dequantize_4bit(*quantize_4bit(x, blocksize=64, quant_type="nf4"))
    assert torch.equal(gb.round(x, "nf4"), expected)
