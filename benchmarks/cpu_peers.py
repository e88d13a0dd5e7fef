"""ggml's and SGLang's experts on the CPU, from the folder that stage_cpu_peers.sh fills."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cffi
import torch  # before ggml, so that both use PyTorch's OpenMP threads

import moe_hal as mh


class Batch(NamedTuple):
    x: torch.Tensor
    routing: mh.Routing


Call = Callable[[], torch.Tensor]
Layer = Callable[[Sequence[Batch]], list[Call]]  # one copy of the weights, which gives a call for each batch

ffi = cffi.FFI()
ffi.cdef("""
typedef struct { size_t mem_size; void *mem_buffer; bool no_alloc; } Params;
typedef struct { int type; void *buffer; } Tensor;  // its first fields
void *ggml_init(Params), ggml_free(void *), *ggml_get_data(Tensor *), ggml_set_output(Tensor *);
size_t ggml_row_size(int, int64_t), ggml_nbytes(Tensor *);
size_t ggml_quantize_chunk(int, void *, void *, int64_t, int64_t, int64_t, void *);
Tensor *ggml_new_tensor_3d(void *, int, int64_t, int64_t, int64_t);
Tensor *ggml_mul_mat_id(void *, Tensor *, Tensor *, Tensor *);
Tensor *ggml_swiglu(void *, Tensor *), *ggml_mul(void *, Tensor *, Tensor *), *ggml_add(void *, Tensor *, Tensor *);
Tensor *ggml_view_2d(void *, Tensor *, int64_t, int64_t, size_t, size_t);
void *ggml_new_graph(void *), ggml_build_forward_expand(void *, Tensor *), *ggml_gallocr_new(void *);
bool ggml_gallocr_alloc_graph(void *, void *), ggml_backend_supports_op(void *, Tensor *);
void *ggml_backend_cpu_init(void), *ggml_backend_cpu_reg(void), *ggml_backend_cpu_buffer_type(void);
void *ggml_backend_get_device(void *), *ggml_backend_reg_get_proc_address(void *, const char *);
void *ggml_backend_buft_alloc_buffer(void *, size_t), *ggml_backend_alloc_ctx_tensors_from_buft(void *, void *);
void ggml_backend_buffer_free(void *), ggml_backend_tensor_set(Tensor *, void *, size_t, size_t);
void ggml_backend_cpu_set_n_threads(void *, int), ggml_log_set(void (*)(int, const char *, void *), void *);
int ggml_backend_graph_compute(void *, void *);
""")
GGML_TYPES = {"f32": 0, "q4_0": 2, "q8_0": 8, "i32": 26, "bf16": 30, "mxfp4": 39}
_SILENCE = ffi.callback("void(int, const char *, void *)", lambda level, text, data: None)


def _address(tensor: torch.Tensor) -> Any:
    return ffi.cast("void *", tensor.data_ptr())


class Ggml:
    """llama.cpp's block: two `mul_mat_id`, SwiGLU and a weighted sum, on repacked weights where it has them."""

    def __init__(self, folder: Path, kind: str, weights: mh.ExpertWeights, repeats: int) -> None:
        self.lib = lib = ffi.dlopen(str(folder / "libggml-cpu.so"))
        lib.ggml_log_set(_SILENCE, ffi.NULL)
        self.backend, self.plain = lib.ggml_backend_cpu_init(), lib.ggml_backend_cpu_buffer_type()
        self.allocators = functools.cache(lambda tokens: lib.ggml_gallocr_new(self.plain))  # layers share scratch
        self.kind, self.stacks = GGML_TYPES[kind], []
        for stack in weights.gate_up, weights.down:
            experts, outputs, inputs = stack.shape
            packed = torch.empty(experts, outputs, lib.ggml_row_size(self.kind, inputs), dtype=torch.uint8)
            for matrix, into in zip(stack.float(), packed, strict=True):
                lib.ggml_quantize_chunk(self.kind, _address(matrix), _address(into), 0, outputs, inputs, ffi.NULL)
            self.stacks.append((packed.repeat(repeats, 1, 1), (experts * repeats, outputs, inputs)))

    def _context(self) -> Any:
        return ffi.gc(self.lib.ggml_init((1 << 20, ffi.NULL, True)), self.lib.ggml_free)

    def _hold(self, kind: int, values: torch.Tensor, shape: Sequence[int], buffer_type: Any) -> tuple[Any, ...]:
        """A ggml tensor, followed by what keeps it alive."""
        lib, context = self.lib, self._context()
        tensor = lib.ggml_new_tensor_3d(context, kind, *reversed(shape))
        buffer = ffi.gc(
            lib.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type), lib.ggml_backend_buffer_free
        )
        lib.ggml_backend_tensor_set(tensor, _address(values), 0, lib.ggml_nbytes(tensor))
        return tensor, context, buffer

    def _best_buffer_type(self, shape: Sequence[int]) -> Any:
        """As llama.cpp chooses it: the first of the processor's own that can multiply such weights."""
        lib, context = self.lib, self._context()
        weights = lib.ggml_new_tensor_3d(context, self.kind, *reversed(shape))
        x = lib.ggml_new_tensor_3d(context, GGML_TYPES["f32"], shape[2], 8, 512)
        product = lib.ggml_mul_mat_id(
            context, weights, x, lib.ggml_new_tensor_3d(context, GGML_TYPES["i32"], 8, 512, 1)
        )
        lister = lib.ggml_backend_reg_get_proc_address(lib.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
        types = ffi.cast("void **(*)(void *)", lister)(lib.ggml_backend_get_device(self.backend))
        while types[0]:
            weights.buffer = lib.ggml_backend_buft_alloc_buffer(types[0], 0)
            supported = lib.ggml_backend_supports_op(self.backend, product)
            lib.ggml_backend_buffer_free(weights.buffer)
            if supported:
                return types[0]
            types += 1
        return self.plain

    def _call(self, stacks: Sequence[tuple[Any, ...]], batch: Batch) -> Call:
        lib, context, (tokens, hidden), top_k = self.lib, self._context(), batch.x.shape, batch.routing.ids.shape[1]
        held = [
            *stacks,
            self._hold(GGML_TYPES["f32"], batch.x.float(), (tokens, 1, hidden), self.plain),
            self._hold(GGML_TYPES["i32"], batch.routing.ids, (1, tokens, top_k), self.plain),
            self._hold(GGML_TYPES["f32"], batch.routing.weights, (tokens, top_k, 1), self.plain),
        ]
        gate_up, down, x, ids, factors = (parts[0] for parts in held)
        activated = lib.ggml_swiglu(context, lib.ggml_mul_mat_id(context, gate_up, x, ids))
        rows = lib.ggml_mul(context, lib.ggml_mul_mat_id(context, down, activated, ids), factors)
        slots = [
            lib.ggml_view_2d(context, rows, hidden, tokens, 4 * top_k * hidden, 4 * k * hidden) for k in range(top_k)
        ]
        out, graph = functools.reduce(functools.partial(lib.ggml_add, context), slots), lib.ggml_new_graph(context)
        lib.ggml_set_output(out)
        lib.ggml_build_forward_expand(graph, out)
        if not lib.ggml_gallocr_alloc_graph(self.allocators(tokens), graph):
            raise MemoryError("ggml could not allocate its graph")
        memory = ffi.buffer(lib.ggml_get_data(out), lib.ggml_nbytes(out))
        result = torch.frombuffer(memory, dtype=torch.float32).view(tokens, hidden)

        def call(alive: object = (context, held)) -> torch.Tensor:
            lib.ggml_backend_cpu_set_n_threads(self.backend, torch.get_num_threads())
            if lib.ggml_backend_graph_compute(self.backend, graph):
                raise RuntimeError("ggml failed")
            return result

        return call

    def __call__(self) -> Layer:
        """One more copy of the weights."""
        stacks = [self._hold(self.kind, packed, shape, self._best_buffer_type(shape)) for packed, shape in self.stacks]
        return lambda batches: [self._call(stacks, batch) for batch in batches]


def sglang(folder: Path, weights: mh.ExpertWeights) -> Layer:
    """`fused_experts_cpu` on its own repacking of bf16 or block FP8 weights. It leaves the activations in bf16."""
    torch.ops.load_library(folder / "_C.abi3.so")
    packed = [torch.ops._C.convert_weight_packed(stack) for stack in (weights.gate_up, weights.down)]
    method, block = (2, [128, 128]) if weights.quantization else (0, None)
    options = method, weights.gate_up_scale, weights.down_scale, None, None, None, block, None, None, None, None, True
    experts = torch.ops._C.fused_experts_cpu

    def call(x: torch.Tensor, routing: mh.Routing) -> torch.Tensor:
        experts(out := torch.empty_like(x), x, *packed, *routing, *options)
        return out

    return lambda batches: [functools.partial(call, *batch) for batch in batches]
