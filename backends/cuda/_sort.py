"""Launches the sort of routing slots by expert, and the making of a GEMM schedule."""

from __future__ import annotations

from moe_hal.backends.cuda._driver import Gpu, Step
from moe_hal.backends.cuda._operands import ceil_div
from moe_hal.backends.cuda._program import Launch

MAX_EXPERTS = 1024  # each warp keeps a counter per expert in shared memory
_MAX_BLOCKS = 64  # each block reads every block's counts
_MAX_RECOUNTED = 12_288  # slots. On an H100 recounting is free at 8,192, and costs 11 us at 65,536
_PARAMS = "PqPqPPPPPPiiii"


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
    """Sorts `slots` slots. Each block counts them all for itself, unless they are so many that a launch costs less."""

    def __init__(self, gpu: Gpu, experts: int, slots: int, alignment: int = 1, tile_rows: int = 1) -> None:
        threads = _threads(experts)
        blocks = 1 if slots <= 3 * threads else min(_MAX_BLOCKS, ceil_div(slots, threads))
        per_lane = ceil_div(slots, blocks * threads)
        blocks = ceil_div(slots, per_lane * threads)
        names = ["place_slots"] if slots <= _MAX_RECOUNTED else ["count_slots", "place_slots"]
        self.launches = [_launch(gpu, name, experts, blocks) for name in names]
        self.counts_bytes = 4 * blocks * experts * (len(names) - 1)
        self._tail = slots, 32 * per_lane, alignment, tile_rows

    def steps(self, ids: tuple[int, int], weights: tuple[int, int], counts: int, *outputs: int) -> list[Step]:
        """The arguments are the fields of sort.cu's `Params`, from `ids` to `schedule`."""
        fields = *ids, *weights, counts if self.counts_bytes else 0, *outputs, *self._tail
        return [launch.step(*fields) for launch in self.launches]


class ScheduleOffsets:
    """Schedules rows that the caller has already grouped."""

    def __init__(self, gpu: Gpu, experts: int, rows: int, tile_rows: int) -> None:
        self.launch = _launch(gpu, "schedule_offsets", experts, min(_MAX_BLOCKS, ceil_div(rows, 16 * tile_rows)))
        self._tail = rows, 0, 1, tile_rows

    def step(self, offsets: int, item_size: int, bounds: int, schedule: int) -> Step:
        return self.launch.step(offsets, item_size, 0, 0, 0, 0, 0, 0, bounds, schedule, *self._tail)
