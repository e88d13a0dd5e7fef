"""Batch invariance for steps that are written in framework ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from moe_hal.plugin import Framework, Tensor, platform_of

_CUDA_TILE = 64
# Each tile's small result lands among large temporaries, and keeps the host's allocator from reusing their room.
_TILES_IN_A_RUN = 64


def in_equal_tiles(fw: Framework, compute: Callable[..., Sequence[Tensor]], *inputs: Tensor | None) -> list[Tensor]:
    """Run `compute` on tiles of `inputs`, which have a row for each of one or more tokens, and join its results.

    Frameworks pick a GEMM kernel by shape, so a token's bits stay put only if every call has the same one.
    Tensor cores treat all rows of a tile alike. A CPU's vector loops do not, so there a tile is one token.
    """
    rows: Tensor = inputs[0]
    height, tokens = _CUDA_TILE if platform_of(rows).is_cuda() else 1, rows.shape[0]

    def tile(tensor: Tensor, start: int) -> Tensor:
        spare = start + height - tokens
        padding = [fw.zeros((spare, tensor.shape[1]), fw.dtype(tensor), tensor)] if spare > 0 else []
        return fw.clone(fw.concat([tensor[start : start + height], *padding]))

    def joined(parts: list[Sequence[Tensor]]) -> list[Tensor]:
        return [fw.concat([part[index] for part in parts]) for index in range(len(parts[0]))]

    def run_of_tiles(first: int) -> Sequence[Tensor]:
        starts = range(first, min(first + _TILES_IN_A_RUN * height, tokens), height)
        return joined([compute(*[None if t is None else tile(t, start) for t in inputs]) for start in starts])

    runs = [run_of_tiles(first) for first in range(0, tokens, _TILES_IN_A_RUN * height)]
    return [tensor[:tokens] for tensor in (runs[0] if len(runs) == 1 else joined(runs))]
