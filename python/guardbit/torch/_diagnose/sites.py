"""A model's tree, its blocks, and the sites among which the search looks for a fault."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .._autocast.plan import Plan

Node = dict[str, Any]


@dataclass
class Activity:
    """The paths of the modules that ran, that compute something themselves, and that multiply."""

    called: set[str] = field(default_factory=set)
    computing: set[str] = field(default_factory=set)
    multiplying: set[str] = field(default_factory=set)


def _nodes(modules: dict[str, nn.Module], plan: Plan, seen: Activity) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    counted: set[nn.Parameter] = set()
    for path, module in modules.items():
        own = set(module.parameters(recurse=False)) - counted
        counted |= own
        always, if_frozen = plan.products[path] if path in seen.multiplying else (False, False)
        nodes[path] = {
            "path": path,
            "parameters": sum(p.numel() for p in own),
            "roles": ["matmul", "accumulate"] * always + ["frozen"] * if_frozen,
            "children": [],
        }
        if path:
            nodes[path.rpartition(".")[0]]["children"].append(nodes[path])
    return nodes


def _blocks(modules: dict[str, nn.Module], nodes: dict[str, Node]) -> list[str]:
    """The outermost items of lists that have parts of their own."""
    blocks: list[str] = []
    for path, node in nodes.items():
        parent = modules[path.rpartition(".")[0]]
        is_block = path and isinstance(parent, nn.ModuleList | nn.Sequential) and node["children"]
        if is_block and not (blocks and path.startswith(f"{blocks[-1]}.")):
            blocks.append(path)
    return blocks


def described(model: nn.Module, plan: Plan, seen: Activity) -> dict[str, Any]:
    modules = dict(model.named_modules())
    nodes = _nodes(modules, plan, seen)
    blocks = _blocks(modules, nodes)
    # A transformer's blocks are such, where a list of experts has only layers in it.
    deep = [path for path in blocks if any(part["children"] for part in nodes[path]["children"])]

    def sites_in(node: Node) -> Iterator[str]:
        """A module that computes is one site with all its parts, unless it is a large one."""
        path, parts = node["path"], node["children"]
        is_leaf = not any(part["path"] in seen.called or part["children"] for part in parts)
        if path and path in seen.called and (is_leaf or path in seen.computing):
            yield path
            has_most = 2 * len([*modules[path].modules()]) > len(modules)
            if not has_most and not any(block.startswith(f"{path}.") for block in deep):
                return
        for part in parts:
            yield from sites_in(part)

    return {"model": nodes[""], "sites": list(sites_in(nodes[""])), "blocks": blocks}
