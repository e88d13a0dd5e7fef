"""The sort of routing slots by expert, and the making of a GEMM schedule."""

from __future__ import annotations

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.operands import ceil_div
from moe_hal.backends._gpu.program import Function
from moe_hal.backends._gpu.runtime import Geometry, Gpu, Launch
from moe_hal.plugin import MAX_ROWS

MAX_EXPERTS = 1024  # each warp keeps a counter per expert in shared memory
_MAX_BLOCKS = 64  # each block reads every block's counts
_MAX_RECOUNTED = 12_288  # slots. On an H100 recounting is free at 8,192, and costs 11 us at 65,536


def too_many_experts(experts: int) -> str | None:
    return f"there are {experts} experts, above {MAX_EXPERTS}" if experts > MAX_EXPERTS else None


def most_tiles(rows: int, experts: int, tile_rows: int) -> int:
    """However `rows` fall to the experts."""
    return min(rows, experts + rows // tile_rows)


def schedule_bytes(rows: int, experts: int, tile_rows: int) -> int:
    return 16 * (1 + most_tiles(rows, experts, tile_rows))


def _function(gpu: Gpu, name: str, experts: int, map_size: int = 0) -> Function:
    threads = 512 if experts <= 512 else 256
    constants = {"EXPERTS": experts, "THREADS": threads, "MAP_SIZE": map_size}
    return Function(gpu, f"sort.cu:{name}", params.SORT, constants, Geometry(threads))


class Sort:
    """Each block counts all the slots for itself, unless they are so many that a launch for it costs less."""

    def __init__(
        self,
        gpu: Gpu,
        experts: int,
        alignment: int = 1,
        tile_rows: int = 1,
        map_size: int = 0,
        in_one_launch: bool = False,
    ) -> None:
        self.most_recounted = MAX_ROWS if in_one_launch else _MAX_RECOUNTED
        self.experts, self.alignment, self.tile_rows = experts, alignment, tile_rows
        self.count, self.place = (_function(gpu, name, experts, map_size) for name in ("count_slots", "place_slots"))
        self.functions = [self.count, self.place]
        self.threads = self.place.geometry.threads

    def counts_bytes(self, slots: int) -> int:
        """For up to so many."""
        return 0 if slots <= self.most_recounted else 4 * min(_MAX_BLOCKS, -(-slots // self.threads)) * self.experts

    def launches(
        self,
        slots: int,
        ids: bytes,
        *,
        block_counts: int,
        slot_of_row: int,
        expert_map: bytes = b"",
        weights: bytes = b"",
        row_weights: int = 0,
        row_of: int = 0,
        offsets: int = 0,
        schedule: int = 0,
    ) -> list[Launch]:
        threads, recounts = self.threads, slots <= self.most_recounted
        per_lane = -(-slots // (threads if slots <= 3 * threads else _MAX_BLOCKS * threads))  # few take one block
        blocks = -(-slots // (per_lane * threads))
        argument = params.SORT.pack(
            ids=ids,
            expert_map=expert_map,
            weights=weights,
            block_counts=0 if recounts else block_counts,
            row_of=row_of,
            slot_of_row=slot_of_row,
            row_weights=row_weights,
            offsets=offsets,
            schedule=schedule,
            slots=slots,
            slots_per_warp=self.place.gpu.runtime.lanes * per_lane,
            alignment=self.alignment,
            tile_rows=self.tile_rows,
        )
        place = self.place.handle, blocks, argument
        return [place] if recounts else [(self.count.handle, blocks, argument), place]


class ScheduleOffsets:
    """Schedules rows that the caller has already grouped."""

    def __init__(self, gpu: Gpu, experts: int, tile_rows: int) -> None:
        self.function, self.tile_rows = _function(gpu, "schedule_offsets", experts), tile_rows

    def launch(self, rows: int, offsets: bytes, *, bounds: int, schedule: int) -> Launch:
        argument = params.SORT.pack(
            ids=offsets, offsets=bounds, schedule=schedule, slots=rows, alignment=1, tile_rows=self.tile_rows
        )
        return self.function.handle, min(_MAX_BLOCKS, ceil_div(rows, 16 * self.tile_rows)), argument


class ScheduleCounts:
    """Schedules the live rows at the start of each expert's `capacity`."""

    def __init__(self, gpu: Gpu, experts: int, capacity: int, tile_rows: int) -> None:
        self.function, self.capacity, self.tile_rows = _function(gpu, "schedule_counts", experts), capacity, tile_rows

    def launch(self, counts: bytes, *, schedule: int) -> Launch:
        argument = params.SORT.pack(ids=counts, schedule=schedule, slots=self.capacity, tile_rows=self.tile_rows)
        return self.function.handle, min(_MAX_BLOCKS, ceil_div(self.capacity, 16 * self.tile_rows)), argument
