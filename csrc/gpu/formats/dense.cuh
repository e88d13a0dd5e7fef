// Weights in bf16, fp16 or fp32.
#pragma once
#include "common.cuh"

INLINE void unpack_weights(uint4 vector, float (&values)[16 / sizeof(W)]) { unpack_vector<W>(vector, values); }
