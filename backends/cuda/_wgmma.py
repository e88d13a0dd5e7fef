"""Writes `wgmma.cuh`. PTX names every accumulator register, so each width is its own instruction.

The header offers `wgmma<N>(accumulators, a, b, accumulate)`, a 64 x N product over 32 bytes of inputs. `b` is a
shared-memory descriptor, and `a` is another, or four registers.
"""

from __future__ import annotations

import functools

_TYPES = {"bfloat16": "k16.f32.bf16.bf16", "float16": "k16.f32.f16.f16", "float8_e4m3fn": "k32.f32.e4m3.e4m3"}


def _instruction(width: int, dtype: str, a_in_registers: bool) -> str:
    count = width // 2
    inputs = [f'"r"(a[{i}])' for i in range(4)] if a_in_registers else ['"l"(a)']
    b = count + len(inputs)
    a = _register_list(count, b) if a_in_registers else f"%{count}"
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    # Only 16-bit operands in shared memory can be transposed, and only weights ever are.
    transposes = "" if dtype == "float8_e4m3fn" else ", 0" if a_in_registers else f", %{b + 2}, 0"
    return f"""
template <> INLINE void wgmma<{width}>(float* d, {_a_parameter(a_in_registers)}, u64 b, bool accumulate) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{b + 1}, 0; wgmma.mma_async.sync.aligned.m64n{width}{_TYPES[dtype]}"
               " {_register_list(0, count)}, {a}, %{b}, p, 1, 1{transposes};}}"
               : {outputs}
               : {", ".join(inputs)}, "l"(b), "r"(int(accumulate)), "n"(int(TRANSPOSED)));
}}"""


def _a_parameter(in_registers: bool) -> str:
    return "const u32 (&a)[4]" if in_registers else "u64 a"


@functools.cache
def wgmma_header(dtype: str, widest: int) -> str:
    lines = []
    for a_in_registers in (False, True):
        lines.append(f"template <int N> INLINE void wgmma(float*, {_a_parameter(a_in_registers)}, u64, bool);")
        lines += [_instruction(width, dtype, a_in_registers) for width in range(16, widest + 1, 16)]
    return "\n".join(lines) + "\n"


def _register_list(first: int, end: int) -> str:
    return "{" + ", ".join(f"%{i}" for i in range(first, end)) + "}"
