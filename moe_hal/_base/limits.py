"""Sizes beyond which every op refuses its input, before allocating anything."""

MAX_EXPERTS = 1 << 16
MAX_TOP_K = 1 << 10
MAX_WIDTH = 1 << 20  # hidden and intermediate sizes
MAX_ALIGNMENT = 1 << 12
MAX_ROWS = 1 << 30  # routed rows, padding included: row maps and offsets are int32
