"""The router's GEMM, and `router_logits`. csrc/cuda/router_gemm.cuh explains the tile."""

from __future__ import annotations

from typing import NamedTuple

from moe_hal.backends._gpu import params
from moe_hal.backends._gpu.declare import gpu_kernel
from moe_hal.backends._gpu.operands import Flat, Rows, ceil_div, tier_among
from moe_hal.backends._gpu.program import Constants, Function, load
from moe_hal.backends._gpu.runtime import Geometry, Gpu, Runtime
from moe_hal.backends.cuda._tiling import LEAST_SHARED_BYTES
from moe_hal.plugin import Kernel, RouterLogitsCall, Runner, Tensor

_STEP_INPUTS, _MOST_CHUNKS = 64, 8
_THIN_STAGES_BYTES = 56 << 10  # with the memory of routing, it fits every card
_MAX_EXPERTS = 1024  # a wider matrix is no router, and would need megabytes of parts for each hundred tokens
# The token counts up to which each tile but the last is used. Each but the last splits the inputs over blocks.
_TIERS = (16, 256, 4096)


class _Tile(NamedTuple):
    expert_warps: int
    token_warps: int
    expert_tiles: int
    token_tiles: int

    @property
    def experts(self) -> int:
        return 16 * self.expert_warps * self.expert_tiles

    @property
    def tokens(self) -> int:
        return 16 * self.token_warps * self.token_tiles


def _tile(tier: int, experts: int, x_dtype: str) -> _Tile:
    """Thin tiles spread the weights over the card, and wide ones take the least from L2."""
    if tier < 2:
        return (_Tile(1, 1, 1, 1), _Tile(2, 2, 1, 2))[tier]
    fills_the_card = tier == 2 or experts > 128
    return _Tile(2, 4, 4 if experts > 64 else 2, 2 if fills_the_card and x_dtype != "float32" else 1)


def token_range(call: RouterLogitsCall) -> range:
    return tier_among(_TIERS, call.x.shape[0])[1]


def objection(gpu: Gpu, call: RouterLogitsCall) -> str | None:
    experts, inputs = call.weight.shape
    if experts > _MAX_EXPERTS:
        return f"there are {experts} experts, above {_MAX_EXPERTS}"
    return f"the size {inputs} is not a multiple of 8" if inputs % 8 else None


class RouterGemm:
    """For the call's `token_range`. With `gathered`, a grouped GEMM can read `x` as well."""

    def __init__(self, gpu: Gpu, call: RouterLogitsCall, gathered: bool = False) -> None:
        fw, tier, self.experts = call.fw, tier_among(_TIERS, call.x.shape[0])[0], int(call.weight.shape[0])
        x, weight = self.x, self.weight = Rows(fw, call.x, True, gathered), Rows(fw, call.weight, must_align=True)
        self.bias, self.tile = Flat(fw, call.bias), _tile(tier, self.experts, x.dtype)
        steps, splits, tile = ceil_div(x.width, _STEP_INPUTS), tier < len(_TIERS), self.tile
        chunk_steps = max(ceil_div(steps, _MOST_CHUNKS), 2)
        self.parts = ceil_div(steps, chunk_steps) if splits else 1

        stage_bytes = _STEP_INPUTS * (tile.experts * weight.item_size + tile.tokens * x.item_size)
        most = gpu.shared_bytes if gpu.capability == 90 else LEAST_SHARED_BYTES
        room = _THIN_STAGES_BYTES if tier < 2 else min(most, (3 if splits else 4) * stage_bytes)
        stages = min(room // stage_bytes, (chunk_steps if splits else steps) + 1)
        self.geometry = Geometry(max(32 * tile.expert_warps * tile.token_warps, 128), stages * stage_bytes)
        self.constants: Constants = {
            "T": x.dtype,
            "W": weight.dtype,
            "EXPERTS": self.experts,
            "INPUTS": x.width,
            "CHUNK_STEPS": chunk_steps,
            "SPLIT": splits,
            "STAGES": stages,
            "THREADS": self.geometry.threads,
            **{name.upper(): size for name, size in tile._asdict().items()},
        }

    def blocks(self, tokens: int) -> int:
        return self.parts * ceil_div(self.experts, self.tile.experts) * ceil_div(tokens, self.tile.tokens)

    def parts_bytes(self, tokens: int) -> int:
        return 4 * self.parts * tokens * self.experts

    def argument(self, tokens: int, *, x: int, weight: int, bias: int, parts: int, logits: int = 0) -> bytes:
        return params.ROUTER_GEMM.pack(
            x=x,
            x_stride=self.x.stride,
            weight=weight,
            weight_stride=self.weight.stride,
            bias=self.bias.floats(bias),
            parts=parts,
            logits=logits,
            tokens=tokens,
        )


def _prepare(gpu: Gpu, call: RouterLogitsCall) -> Runner:
    fw, device, gemm = call.fw, call.fw.device(call.x), RouterGemm(gpu, call)
    threads, splits = gemm.geometry.threads, gemm.parts > 1
    multiply = Function(gpu, "router_logits.cu:multiply", params.ROUTER_GEMM, gemm.constants, gemm.geometry)
    add_parts = Function(gpu, "router_logits.cu:add_parts", params.ROUTER_GEMM, gemm.constants, Geometry(threads))
    load(gpu, [multiply, add_parts])
    new_logits, new_parts = fw.row_allocator(gemm.experts, "float32", call.x), fw.row_allocator(None, "uint8", call.x)
    pointer = fw.pointer

    def run(call: RouterLogitsCall) -> Tensor:
        x, weight, bias = gemm.x.of(call.x), gemm.weight.of(call.weight), gemm.bias.of(call.bias)
        tokens = x.shape[0]
        logits = new_logits(tokens, x)
        parts = new_parts(gemm.parts_bytes(tokens), x) if splits else logits
        inputs = {"x": pointer(x), "weight": pointer(weight), "bias": gemm.bias.pointer(bias)}
        argument = gemm.argument(tokens, **inputs, parts=pointer(parts), logits=pointer(logits))
        launches = [(multiply.handle, gemm.blocks(tokens), argument)]
        if splits:
            launches.append((add_parts.handle, ceil_div(tokens * gemm.experts, threads), argument))
        gpu.runtime.enqueue(gpu, fw.stream(device), launches)
        return logits

    return run


def kernel(runtime: Runtime) -> Kernel:
    return gpu_kernel(runtime, "router_logits", "mma", _prepare, objection, token_range)
