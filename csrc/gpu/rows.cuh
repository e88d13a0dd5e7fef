// The frame of the memory-bound kernels: each thread has VECTOR neighbouring elements of one output row.
// Config: T, WIDTH (of an output row), VECTOR, THREADS.
#pragma once
#include "common.cuh"

struct Place { i64 row; int column; };

template <int THREADS_PER_ROW = WIDTH / VECTOR> INLINE Place place_of_thread() {
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  return {i64(index / THREADS_PER_ROW), int(index % THREADS_PER_ROW) * VECTOR};
}

struct alignas(sizeof(T) * VECTOR) Elements { T values[VECTOR]; };
