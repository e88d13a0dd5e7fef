"""The sizes of real models' MoE layers, for benchmarks."""

from typing import NamedTuple


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int


SHAPES = {
    "granite": Shape(32, 8, 1024, 512),
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "ernie-4.5-21b": Shape(64, 6, 2560, 1536),
    "glm-4.5-air": Shape(128, 8, 4096, 1408),
    "deepseek-v3-tp8": Shape(256, 8, 7168, 256),
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
    "qwen3-next": Shape(512, 10, 2048, 512),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880),
}
