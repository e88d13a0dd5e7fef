"""Launches the sort of routing slots by expert, and the making of a GEMM schedule."""

from __future__ import annotations

from moe_hal.backends.cuda._driver import Gpu
from moe_hal.backends.cuda._operands import ceil_div
from moe_hal.backends.cuda._program import Launch

MAX_EXPERTS = 1024  # each warp keeps a counter per expert in shared memory
_MAX_BLOCKS = 64  # each block reads every block's counts
_PARAMS = "PqPqPPPPPPiiiii"


def too_many_experts(experts: int) -> str | None:
    return f"there are {experts} experts, above {MAX_EXPERTS}" if experts > MAX_EXPERTS else None


def most_tiles(rows: int, experts: int, tile_rows: int) -> int:
    """However `rows` fall to the experts."""
    return min(rows, experts + rows // tile_rows)


def schedule_bytes(rows: int, experts: int, tile_rows: int) -> int:
    return 16 * (1 + most_tiles(rows, experts, tile_rows))


def _threads(experts: int) -> int:
    return 512 if experts <= 512 else 256


def _launch(gpu: Gpu, name: str, experts: int, blocks: int) -> Launch:
    threads = _threads(experts)
    return Launch(gpu, f"sort.cu:{name}", _PARAMS, {"EXPERTS": experts, "THREADS": threads}, blocks, threads)


class Sort:
    """Sorts `slots` slots. A few fit one block and one launch; more are counted first."""

    def __init__(self, gpu: Gpu, experts: int, slots: int, top_k: int, alignment: int = 1, tile_rows: int = 1) -> None:
        threads = _threads(experts)
        blocks = 1 if slots <= 3 * threads else min(_MAX_BLOCKS, ceil_div(slots, threads))
        per_lane = ceil_div(slots, blocks * threads)
        blocks = ceil_div(slots, per_lane * threads)
        self.launches = [_launch(gpu, name, experts, blocks) for name in ("count_slots", "place_slots")[blocks == 1 :]]
        self.counts_bytes = 4 * blocks * experts
        self._tail = slots, 32 * per_lane, top_k, alignment, tile_rows

    def __call__(self, stream: int, *pointers: int) -> None:
        """`pointers` are the fields of sort.cu's `Params`, from `ids` to `schedule`."""
        for launch in self.launches:
            launch.run(stream, *pointers, *self._tail)


class ScheduleOffsets:
    """Schedules rows that the caller has already grouped."""

    def __init__(self, gpu: Gpu, experts: int, rows: int, tile_rows: int) -> None:
        self.launch = _launch(gpu, "schedule_offsets", experts, min(_MAX_BLOCKS, ceil_div(rows, 16 * tile_rows)))
        self._tail = rows, 0, 1, 1, tile_rows

    def __call__(self, stream: int, offsets: int, item_size: int, bounds: int, schedule: int) -> None:
        self.launch.run(stream, offsets, item_size, 0, 0, 0, 0, 0, 0, bounds, schedule, *self._tail)
