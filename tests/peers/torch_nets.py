"""Small PyTorch networks of six kinds, and faults to plant in them."""

import copy
import random

import torch
from torch import nn
from torch.nn import functional

WIDTH, CLASSES, ROWS, TOKENS = 32, 8, 16, 6


def mlp():
    layers = [
        part for _ in range(4) for part in (nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH))
    ]
    return nn.Sequential(*layers, nn.Linear(WIDTH, CLASSES))


def cnn():
    def stage(inputs):
        return nn.Sequential(
            nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
        )

    stages = [stage(3), nn.MaxPool2d(2), stage(16), stage(16)]
    return nn.Sequential(*stages, nn.Flatten(), nn.Dropout(0.1), nn.Linear(256, CLASSES))


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.q, self.kv, self.out = (nn.Linear(WIDTH, n * WIDTH) for n in (1, 2, 1))
        self.fused = fused

    def forward(self, x, memory, is_causal=False):
        parts = (self.q(x), *self.kv(memory).chunk(2, -1))
        q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in parts)
        if self.fused:
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        else:
            scores = torch.einsum("bhid,bhjd->bhij", q, k) / q.shape[-1] ** 0.5
            if is_causal:
                later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
                scores = scores.masked_fill(later, -torch.inf)
            y = scores.softmax(-1) @ v
        return self.out(y.transpose(1, 2).flatten(2))


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class Block(nn.Module):
    def __init__(self, fused, decodes=False):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2 + decodes))
        self.attention, self.mlp = Attention(fused), feed_forward()
        self.cross = Attention(fused) if decodes else None

    def forward(self, x, memory=None):
        h = self.norms[0](x)
        x = x + self.attention(h, h, is_causal=memory is not None)
        if memory is not None:
            x = x + self.cross(self.norms[2](x), memory)
        return x + self.mlp(self.norms[1](x))


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, WIDTH, 4, 4), nn.Linear(WIDTH, CLASSES)
        self.positions = nn.Parameter(0.1 * torch.randn(4, WIDTH))
        self.blocks = nn.Sequential(Block(True), Block(True))

    def forward(self, x):
        x = self.blocks(self.patches(x).flatten(2).mT + self.positions)
        return {"logits": self.head(x.mean(1)), "hidden": (x,)}


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES, False)
        nn.init.normal_(self.embedding.weight, std=0.2)
        self.head.weight = self.embedding.weight
        self.encoder, self.decoder = Block(False), Block(False, decodes=True)

    def forward(self, ids):
        memory = self.encoder(self.embedding(ids))
        return self.head(self.decoder(self.embedding(ids.flip(1)), memory)).select(1, -1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm = nn.Linear(WIDTH, WIDTH), nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.mix, self.cell = nn.Linear(WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        state = None
        for step in self.lstm(self.first(x))[0].unbind(1):
            state = self.cell(self.mix(4 * step), state)
        return self.head(state)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(feed_forward() for _ in range(3))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, place = torch.where(chosen == number)
            y.index_add_(0, rows, (expert(x[rows]) * weights[rows, place, None]).to(y.dtype))
        return y


def mixture():
    return nn.Sequential(
        nn.Linear(WIDTH, WIDTH),
        nn.LayerNorm(WIDTH),
        Experts(),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, CLASSES),
    )


NETS = {
    "mlp": (mlp, lambda: torch.randn(ROWS, WIDTH)),
    "cnn": (cnn, lambda: torch.randn(ROWS, 3, 8, 8)),
    "vit": (ViT, lambda: torch.randn(ROWS, 3, 8, 8)),
    "encoder-decoder": (EncoderDecoder, lambda: torch.randint(CLASSES, (ROWS, TOKENS))),
    "recurrent": (Recurrent, lambda: torch.randn(ROWS, TOKENS, WIDTH)),
    "experts": (mixture, lambda: torch.randn(ROWS, WIDTH)),
}


def make(kind, seed=0, batches=4):
    torch.manual_seed(seed)
    build, draw = NETS[kind]
    return build(), [(draw(), torch.randint(CLASSES, (ROWS,))) for _ in range(batches)]


def loss(net, batch):
    y = net(batch[0])
    return functional.cross_entropy((y["logits"] if isinstance(y, dict) else y).float(), batch[1])


def gradient(net):
    return torch.cat([p.grad.double().flatten() for p in net.parameters() if p.grad is not None])


def state_of(net):
    """All that a call must leave as it was, in a form that compares by value."""
    tensors = {
        name: (x.dtype, x.tolist(), None if x.grad is None else x.grad.tolist())
        for name, x in net.state_dict(keep_vars=True).items()
    }
    attributes = [
        (sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks), m.training)
        for m in net.modules()
    ]
    hooks = nn.modules.module
    ambient = (
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        str(torch._C._dispatch_tls_local_include_set()),
        str(torch._C._dispatch_tls_local_exclude_set()),
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        len(hooks._global_forward_hooks) + len(hooks._global_forward_pre_hooks),
        torch.amp.GradScaler.scale,
    )
    return tensors, attributes, ambient, torch.get_rng_state().tolist(), random.getstate()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _with_gradient_through(factor):
    """The identity, whose gradient is `factor` times larger on its way."""
    return Apply(lambda x: x.detach() + (x - x.detach()) / factor * factor)


def _norm_by_hand(x):
    x = x * (500 / x.detach().float().square().mean().sqrt()).item()
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


def _add_outlier(x):
    x = x.clone()
    x[(slice(None), 0) if x.ndim == 4 else (..., 0)] = 3000
    return x


FAULTS = {
    "forward": "fp16-mixed",
    "backward": "fp16-mixed",
    "norm": "fp16-mixed",
    "underflow": "fp16-mixed",
    "outlier": "bf16-mixed,matmul=int8/tensor",
}


def plant(net, batch, fault, seed):
    """At a random layer. Returns the path of the module at fault."""
    paths = [path for path, m in net.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    path = random.Random(seed).choice(paths)
    layer, peaks = copy.deepcopy(net.get_submodule(path)), []
    with net.get_submodule(path).register_forward_hook(
        lambda *seen: peaks.append(seen[2].abs().max().item())
    ):
        loss(net, batch)
    with torch.no_grad():
        if fault == "forward":
            factor = 2e5 / max(peaks)
            for p in layer.parameters():
                p *= factor
            parts, culprit = [layer, Apply(lambda x: x / factor)], 0
        elif fault == "outlier":
            layer.weight[:, 0] = 0
            parts, culprit = [Apply(_add_outlier), layer.requires_grad_(False)], 1
        elif fault == "norm":
            parts, culprit = [layer, Apply(_norm_by_hand)], 1
        else:
            parts, culprit = (
                [layer, _with_gradient_through(2.0 ** (30 if fault == "backward" else -45))],
                1,
            )
    net.set_submodule(path, nn.Sequential(*parts))
    return f"{path}.{culprit}"
