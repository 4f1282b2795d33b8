"""Calls whose dtypes tell one autocast's lists from another's."""

import re
from typing import Any

import torch

# Among them are ops that the CPU's autocast treats in another way, and ops inside other ops.
CALLS = """
a @ b; a @ b1; a1 @ b1; torch.addmm(a, a, b); torch.einsum('ij,jk', a, b); F.linear(a, b, b1)
torch.bmm(a3, b3); F.conv1d(a3, b.unsqueeze(2)); F.conv2d(a4, b4); F.conv_transpose2d(a4, b4)
F.prelu(a, b1); torch.linalg.vecdot(a, b); F.scaled_dot_product_attention(a4, b4, b4)
torch.addr(a, a1, b1); a.exp(); a.log(); a.rsqrt(); a.sqrt(); a ** 2; 2 ** a; a ** b; 1 / a
a.tanh(); a.tan(); a.sigmoid(); a.softmax(1); a.log_softmax(1); a.softmax(1, dtype=a.dtype)
a.sum(); a.sum(1); a.sum(dtype=a.dtype); a.mean(); a.var(); a.cumsum(0); a.prod(); a.norm()
torch.linalg.vector_norm(a); a.logsumexp(0); F.layer_norm(a, [4], b1); F.group_norm(a, 2)
F.rms_norm(a, [4]); F.normalize(a); F.softplus(a); F.gelu(a); F.cross_entropy(a, i)
F.cross_entropy(a, b); F.nll_loss(a, i); F.mse_loss(a, b); F.l1_loss(a, b)
F.binary_cross_entropy_with_logits(a, b); F.cosine_similarity(a, b); torch.cdist(a, b)
F.kl_div(a, b, reduction='sum'); F.interpolate(a4, scale_factor=2); F.avg_pool3d(a4, 1)
F.max_pool2d(a3, 2); F.pad(a3, (1, 1), 'reflect'); F.pad(a3, (1, 1), 'replicate')
F.adaptive_avg_pool2d(a3, 2); a + b; a * b; torch.cat([a, b]); torch.stack([a, b])
torch.addcmul(a, a, b); torch.atan2(a, b); a1.dot(b1); torch.tensordot(a, b); a.index_put((i,), b)
a.scatter_add(0, i.expand(4, 4), b); a.trace(); F.embedding(i, a); a.clone().exp_()
a.double() @ b.double(); torch.where(a > 0, a, b)
"""


def dtypes_of_calls(narrow: torch.dtype) -> dict[Any, torch.dtype]:
    """On the default device, with inputs in fp32, in `narrow`, and in one of each."""
    found = {}
    for first, second in [(torch.float32,) * 2, (narrow, torch.float32), (narrow, narrow)]:
        names = {"i": torch.zeros(4, dtype=torch.long), "torch": torch, "F": torch.nn.functional}
        for axes, shape in {"": (4, 4), 1: (4,), 3: (1, 4, 4), 4: (1, 1, 4, 4)}.items():
            names[f"a{axes}"] = torch.rand(shape, dtype=first)
            names[f"b{axes}"] = torch.rand(shape, dtype=second)
        for call in re.split(r"; |\n", CALLS.strip()):
            found[call, first, second] = eval(call, names).dtype
    return found
