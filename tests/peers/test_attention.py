"""Attention's roundings, against NumPy statements of docs/reference/attention.md."""

import guardbit as gb
import ml_dtypes
import numpy as np
import pytest
import torch

TOKENS, SIZE = 300, 32
SCALE = SIZE**-0.5
HIDDEN = np.triu(np.ones((TOKENS, TOKENS), bool), 1)


def bf16(x):
    return x.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)


def inputs():
    q, k, v, dout = bf16(np.random.default_rng(0).standard_normal((4, TOKENS, SIZE)))
    return q, k, bf16(v + 2), dout


def ours(recipe, q, k, v, dout, **how):
    tensors = [gb.tensor(x[None], requires_grad=True) for x in (q, k, v)]
    with gb.autocast(recipe):
        out = gb.attention(*tensors, **how)
    out.backward(gb.tensor(dout[None]))
    return [x.numpy()[0] for x in (out, *(t.grad for t in tensors))]


def flash_attention_2(q, k, v, dout):
    scores = np.where(HIDDEN, -np.inf, q @ k.T * SCALE)
    top, denominator, numerator = np.full((TOKENS, 1), -1e300), 0, 0
    for keys in reversed([slice(first, first + 128) for first in range(0, TOKENS, 128)]):
        before, top = top, np.maximum(top, scores[:, keys].max(1, keepdims=True))
        e = np.exp(scores[:, keys] - top)
        denominator = denominator * np.exp(before - top) + e.sum(1, keepdims=True)
        numerator = numerator * np.exp(before - top) + bf16(e) @ v[keys]
    out = bf16(numerator / denominator)
    p = np.exp(scores - top) / denominator
    ds = bf16(p * (dout @ v.T - (dout * out).sum(1, keepdims=True)))
    return out, bf16(SCALE * ds @ k), bf16(SCALE * ds.T @ q), bf16(bf16(p).T @ dout)


@pytest.mark.parametrize("how", [{"is_causal": True}, {"attn_mask": ~HIDDEN}])
def test_flash_has_flash_attention_2s_roundings(how):
    expected = flash_attention_2(*inputs())
    flash, whole = (ours(f"bf16-mixed,softmax={s}", *inputs(), **how) for s in ("flash", "whole"))
    # fp32 and fp64 arithmetic fall on different sides of a few roundings.
    assert min(np.mean(a == b) for a, b in zip(flash, expected, strict=True)) > 0.99
    assert max(np.mean(a == b) for a, b in zip(whole[1:3], expected[1:3], strict=True)) < 0.9


def test_each_product_rounds_its_operands_along_its_own_sum_in_tiles_of_128_queries():
    def product(a, b):
        def rows(x):
            scale = (abs(x).max(1, keepdims=True) / 31).astype(np.float32)
            return np.rint(x / np.where(scale > 0, scale, 1)) * scale

        return rows(a) @ rows(b.T).T

    # With no ties, which a few bits in the inputs would make.
    q, k, v, dout = np.random.default_rng(1).standard_normal((4, TOKENS, SIZE))
    smooth = k - k.mean(0)
    out, dq, dk, dv = np.zeros((4, TOKENS, SIZE))
    for first in range(0, TOKENS, 128):
        own, seen = slice(first, first + 128), slice(first + 128)
        scores = np.where(HIDDEN[own, seen], -np.inf, product(q[own], smooth[seen].T) * SCALE)
        p = torch.softmax(torch.tensor(scores), 1).numpy()
        out[own] = product(p, v[seen])
        dp = product(dout[own], v[seen].T)
        ds = p * (dp - (p * dp).sum(1, keepdims=True)) * SCALE
        dq[own] = product(ds, smooth[seen])
        dk[seen] += product(ds.T, q[own])
        dv[seen] += product(p.T, dout[own])
    found = ours("fp64,attention=int6/smooth", q, k, v, dout, is_causal=True)
    np.testing.assert_allclose(found, [out, dq, dk, dv], rtol=0, atol=1e-10)


def test_a_role_that_would_be_passed_over_is_refused():
    with pytest.raises(gb.InputError, match="`attention`"), gb.autocast("fp32,attention.key=int8"):
        gb.tensor([1.0]).exp()
    layer = torch.nn.Linear(2, 2)
    for entry in ("cache=int8", "accumulate.attention=fp16", "softmax=flash"):
        with pytest.raises(gb.InputError, match="PyTorch model"):
            gb.autocast(f"bf16-mixed,{entry}", layer).__enter__()
