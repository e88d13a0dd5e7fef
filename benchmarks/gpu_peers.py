"""The kernels that a user would pick instead of moe_hal. `stage_peers.sh` fetches them into $PEERS_DIR (.peers)."""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from gpu_timing import graph_us
from torch import Tensor

STAGED = Path(os.environ.get("PEERS_DIR", ".peers"))


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    group: int
    warps: int
    stages: int


TILES = [
    Tile(16, 32, 256, 1, 4, 3),
    Tile(16, 64, 128, 1, 4, 4),
    Tile(16, 128, 128, 1, 4, 3),
    Tile(32, 128, 128, 1, 4, 3),
    Tile(64, 128, 64, 1, 4, 4),
    Tile(64, 256, 64, 1, 4, 4),
    Tile(128, 128, 64, 16, 8, 3),
    Tile(128, 256, 64, 16, 8, 4),
]


def plausible_tiles(rows_per_expert: float) -> list[Tile]:
    return [tile for tile in TILES if (tile.m <= 64 if rows_per_expert < 16 else tile.m >= min(64, rows_per_expert))]


@functools.cache
def vllm_ops() -> Any:
    torch.ops.load_library(str(STAGED / "vllm/_moe_C_stable_libtorch.abi3.so"))
    return torch.ops._moe_C


@functools.cache
def _vllm_triton_kernel() -> Any:
    """Lifted out of its module, which would import all of vLLM. Triton needs the source in a file."""
    tree = ast.parse((STAGED / "vllm/fused_moe.py").read_text())
    wanted = [node for node in tree.body if getattr(node, "name", "") in ("write_zeros_to_output", "fused_moe_kernel")]
    path = Path(tempfile.mkdtemp()) / "vllm_triton.py"
    path.write_text("\n".join(["import triton", "import triton.language as tl", *map(ast.unparse, wanted), ""]))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.fused_moe_kernel


@triton.jit
def _swiglu_kernel(source, target, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(source + row * 2 * width + columns, columns < width).to(tl.float32)
    up = tl.load(source + row * 2 * width + width + columns, columns < width).to(tl.float32)
    tl.store(target + row * width + columns, gate * tl.sigmoid(gate) * up, columns < width)


def swiglu(x: Tensor) -> Tensor:
    """Stands in for vLLM's activation kernel, whose library is too large to stage."""
    rows, width = x.shape[0], x.shape[1] // 2
    out, block = x.new_empty(rows, width), min(1024, triton.next_power_of_2(width))
    _swiglu_kernel[(rows, triton.cdiv(width, block))](x, out, width, block, num_warps=max(1, block // 256))
    return out


def vllm_experts(x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor, tile: Tile) -> Tensor:
    """vLLM's Triton pipeline, with its own alignment and sum kernels."""
    (tokens, top_k), experts, slots = ids.shape, gate_up.shape[0], ids.numel()
    unsorted = slots * 4 <= experts
    rows = slots * tile.m if unsorted else min(slots * tile.m, slots + experts * (tile.m - 1))
    if unsorted:
        order, block_expert, used = None, ids.view(-1), ids.new_full((1,), rows)
    else:
        order, block_expert, used = ids.new_empty(rows), ids.new_empty(triton.cdiv(rows, tile.m)), ids.new_empty(1)
        vllm_ops().moe_align_block_size(ids, experts, tile.m, order, block_expert, used, None)

    def gemm(a: Tensor, b: Tensor, rows_per_token: int, weighted: bool) -> Tensor:
        n, k = b.shape[1:]
        c = a.new_empty(slots, n)
        _vllm_triton_kernel()[(triton.cdiv(rows, tile.m) * triton.cdiv(n, tile.n),)](
            *(a, b, None, c, None, None, None, weights, order, block_expert, used, None, n, k, rows, slots),
            *(a.stride(0), 1, b.stride(0), 1, b.stride(1), n, 1, *[0] * 9, unsorted),
            *(tile.m, tile.n, tile.k, tile.group, 1, weighted, rows_per_token, tl.bfloat16, *[False] * 7),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return c

    out = torch.empty_like(x)
    vllm_ops().moe_sum(gemm(swiglu(gemm(x, gate_up, top_k, False)), down, 1, True).view(tokens, top_k, -1), out)
    return out


def grouped_mm_experts(x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """`torch._grouped_mm` (CUTLASS) between vLLM's permute and unpermute kernels."""
    experts, top_k, count = gate_up.shape[0], ids.shape[1], ids.numel()
    rows, offsets = x.new_empty(count, x.shape[1]), ids.new_empty(experts + 1, dtype=torch.int64)
    slots, row_of = torch.arange(count, dtype=torch.int32, device="cuda").view_as(ids), torch.empty_like(ids)
    vllm_ops().moe_permute(x, ids, slots, None, experts, experts, top_k, rows, offsets, row_of, ids.new_empty(count))
    ends = offsets[1:].int()
    rows = torch._grouped_mm(swiglu(torch._grouped_mm(rows, gate_up.mT, ends)), down.mT, ends)
    out = torch.empty_like(x)
    vllm_ops().moe_unpermute(rows, weights, row_of, None, top_k, out)
    return out


def deepgemm_fp8_us(ids: Tensor, projections: list[tuple[Tensor, Tensor]]) -> float:
    """DeepGEMM's FP8 GEMMs alone, one per (weights, scales), on rows already permuted, padded and quantised."""
    import deep_gemm

    alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()
    counts = ids.view(-1).bincount(minlength=len(projections[0][0]))
    expert_of_row = torch.repeat_interleave((counts + alignment - 1) // alignment * alignment).int()
    rows, total = len(expert_of_row), 0.0
    for projection in projections:
        _, n, k = projection[0].shape
        a = torch.randn(rows, k, device="cuda", dtype=torch.bfloat16)
        quantized = a.to(torch.float8_e4m3fn), torch.rand(k // 128, rows, device="cuda").T
        arguments = quantized, projection, a.new_empty(rows, n), expert_of_row
        total += graph_us([functools.partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, *arguments)] * 2)
    return total
