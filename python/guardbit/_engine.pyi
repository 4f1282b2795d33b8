from collections.abc import Callable, Sequence
from typing import Any

version: str

class InputError(ValueError): ...

class Diverged(ArithmeticError):
    first_nonfinite: dict[str, Any]

class Values:
    @property
    def shape(self) -> list[int]: ...
    @property
    def format(self) -> str: ...
    @property
    def bytes(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def has_codes(self) -> bool: ...
    @property
    def is_parameter(self) -> bool: ...
    def to(self, format: str) -> Values: ...
    def copy(self, format: str) -> Values: ...
    def on(self, device: str, /) -> Values: ...
    def assign(self, values: Values, /) -> None: ...
    def detached(self) -> Values: ...
    def export(self, keeps_half: bool = True) -> Any: ...

class Code: ...

class Recipe:
    def __init__(self, text: str) -> None: ...
    @property
    def has_history(self) -> bool: ...
    def check(self, paths: Sequence[str]) -> None: ...
    def check_globs(self, paths: Sequence[str]) -> None: ...

class Step:
    def __init__(
        self,
        op: str,
        inputs: Sequence[Values],
        wanted: Sequence[bool],
        number: float,
        integers: Sequence[int],
        format: str,
        code: Code | None,
        recipe: Recipe | None,
        path: str,
        reach: int,
        seed: tuple[int, int],
        observed: bool,
    ) -> None: ...
    @property
    def result(self) -> Values: ...
    def backward(self, dy: Values) -> list[Values | None]: ...
    def take_events(self) -> list[tuple[str, str, list[Values | None], list[Values | None]]]: ...

class Tree:
    def call(self, path: str, work: Callable[[], Any], /) -> Any: ...

class Job:
    name: str
    parts: list[Any]
    blocks: list[str]
    stages: list[str]
    examples: int
    held_out: int
    loss: Callable[[Tree, list[Values], int, bool], Values]
    on_open: Callable[[], None]
    on_trained: Callable[[int, Values], None]
    def add_hash(self, key: str, hash: str, /) -> None: ...

class Rule: ...

class Optimizer:
    def __init__(
        self, parts: list[Any], recipe: str, words: list[bytes], rule: Rule | None, seed: int, /
    ) -> None: ...
    @property
    def loss_scale(self) -> float: ...
    def step(
        self, weights: list[Values], gradients: list[Values | None], lr: float, /
    ) -> tuple[list[Values], float, bool]: ...

class BuiltIn:
    def __init__(self, flags: list[str], /) -> None: ...
    @property
    def head_weight(self) -> str: ...
    def parts(self) -> list[Any]: ...
    def code(
        self,
        ids: list[int],
        length: int,
        has_head: bool,
        trained: list[bool],
        paths: list[str],
        tree: Tree | None,
        /,
    ) -> Code: ...
    def encode(self, text: str, /) -> list[int]: ...
    def decode(self, ids: list[int], /) -> bytes: ...

def run_in_job(
    op: str,
    inputs: Sequence[Values],
    number: float,
    integers: Sequence[int],
    format: str,
    code: Code | None,
    is_recording: bool,
    is_wide: bool,
    seed: tuple[int, int] | None,
    /,
) -> Values: ...
def run_command(
    words: list[bytes],
    job: Job | None,
    log: Callable[[bytes], None],
    should_stop: Callable[[], bool],
    rule: Rule | None,
    /,
) -> tuple[str, bytes]: ...
def own_rule(
    title: str,
    name: str,
    state: list[tuple[str, bool]],
    flags: list[str],
    takes_whole: bool,
    covers: Callable[[str, list[int]], bool] | None,
    step: Callable[[str, list[Values], tuple[Any, ...], int], list[Values]],
    /,
) -> Rule: ...
def leave() -> None: ...
def own_op(
    name: str,
    forward: Callable[[list[Values], int], list[Values]],
    backward: Callable[[Values, list[Values], int], list[Values | None]],
    /,
) -> Code: ...
def needs_gradient(x: Values, /) -> bool: ...
def open_device(name: str, /) -> str: ...
def borrow_on_gpu(array: Any, device: str, exact: bool, stream: int, /) -> Values: ...
def borrow(array: Any, /) -> Values: ...
def draw(shape: list[int], deviation: float, bound: float, seed: tuple[int, int], /) -> Values: ...
def define_table(name: str, levels: Sequence[float]) -> None: ...
def define_function(name: str, round: Callable[[Values], Values]) -> None: ...
def with_tables_spelt_out(recipe: str) -> str: ...
def holds(wide: str, narrow: str) -> bool: ...
def is_double(format: str, /) -> bool: ...
def from_narrow_dlpack(array: Any, /) -> Values: ...
def mark_as_copy(capsule: Any, /) -> None: ...
def total(terms: Sequence[Values]) -> Values: ...
def set_thread_count(threads: int) -> None: ...

# For guardbit/torch/.

class LossScaler:
    def __init__(self, recipe: Recipe, /) -> None: ...
    @property
    def scale(self) -> float: ...
    @property
    def is_dynamic(self) -> bool: ...
    def can_back_off(self) -> bool: ...
    def update(self, overflowed: bool, /) -> None: ...

class Sketch:
    def __init__(self, x: Values, factor: float, /) -> None: ...

class OpReports:
    def count(self, module: str, op: str, kind: str, values: Values, /) -> None: ...
    def add(
        self,
        module: str,
        op: str,
        is_forward: bool,
        results: Sequence[tuple[Values, Values, Sketch | None]],
        input: Values | None,
        source: str,
        /,
    ) -> None: ...

class Request:
    recipe: str
    first_item: int
    items: int
    loss_scale: float
    rounding_seed: int
    reshuffles: bool
    is_reference: bool
    is_first: bool
    reports: OpReports | None

def diagnose_external(
    words: list[bytes],
    subject: Any,
    log: Callable[[bytes], None],
    should_stop: Callable[[], bool],
    /,
) -> tuple[str, bytes]: ...
def roles_at(recipe: Recipe, path: str, reach: int, /) -> dict[str, tuple[list[str], str]]: ...
def gemm(a: Values, b: Values, addend: Values | None, out: Values, /) -> None: ...
def layer_product(
    recipe: Recipe,
    path: str,
    phase: str,
    left: Values,
    right: Values,
    bias: Values | None,
    is_frozen: bool,
    seed: int,
    out: Values,
    /,
) -> None: ...
def adamw_step(
    recipe: Recipe,
    path: str,
    reach: int,
    weights: Values,
    gradient: Values,
    state: list[Values],
    t: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    seed: int,
    /,
) -> None: ...
def describe(first_nonfinite: str, /) -> str: ...
def magnitude(value: float, /) -> str: ...
def largest_finite(format: str, /) -> float: ...
