"""Finds the weight matrices of a checkpoint, whether each is a tensor or lies in a stack of experts."""

import math
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from sparkserve.checkpoint.headers import BITS, TensorEntry

_STACK = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)(?:\.weight)?")


class Matrix(Struct, frozen=True, omit_defaults=True):
    """The weights of one linear layer, and where the source keeps them."""

    module: str  # its name in a build
    file: str
    tensor: str
    dtype: str
    rows: int
    columns: int
    expert: int | None = None  # its place in a stack
    first_row: int = 0
    transposed: bool = False

    @property
    def bytes(self) -> int:
        return self.rows * self.columns * BITS[self.dtype] // 8


def list_matrices(shards: Mapping[str, Mapping[str, TensorEntry]]) -> Iterator[Matrix]:
    """Yield every matrix. Stacked experts are yielded one by one, as the engines read quantized ones."""
    stacks: dict[str, dict[str, tuple[str, str, TensorEntry]]] = {}
    names = {name for entries in shards.values() for name in entries}
    for file, entries in shards.items():
        for name, entry in entries.items():
            if entry.dtype not in ("BF16", "F16", "F32") or not math.prod(entry.shape):
                continue
            if len(entry.shape) == 3 and (found := _STACK.fullmatch(name)):
                stacks.setdefault(found[1], {})[found[2]] = file, name, entry
            elif len(entry.shape) == 2 and name.endswith(".weight"):
                rows, columns = entry.shape
                yield Matrix(name.removesuffix(".weight"), file, name, entry.dtype, rows, columns)
    for parent, pair in stacks.items():
        # gpt-oss's stack, which has biases, alternates the gate's rows with the others.
        if len(pair) == 2 and f"{parent}.gate_up_proj_bias" not in names:
            yield from _split_stack(parent, pair["gate_up_proj"], pair["down_proj"])


def _split_stack(
    parent: str, gate_up: tuple[str, str, TensorEntry], down: tuple[str, str, TensorEntry]
) -> Iterator[Matrix]:
    """Yield each expert's three matrices. Llama 4 and Qwen3-VL store them transposed, which only the shapes show."""
    count, hidden, width = down[2].shape
    transposed = gate_up[2].shape != (count, 2 * width, hidden)
    if transposed:
        hidden, width = width, hidden
        if gate_up[2].shape != (count, hidden, 2 * width):
            return
    places = {
        "gate_proj": (gate_up, width, hidden, 0),
        "up_proj": (gate_up, width, hidden, width),
        "down_proj": (down, hidden, width, 0),
    }
    for expert in range(count):
        for leaf, ((file, name, entry), rows, columns, first) in places.items():
            yield Matrix(f"{parent}.{expert}.{leaf}", file, name, entry.dtype, rows, columns, expert, first, transposed)
