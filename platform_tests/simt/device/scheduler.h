// What a kernel's code asks of the scheduler.
#pragma once

struct Dim3 { unsigned x, y, z; };
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {

using Bits = unsigned long long;

// What the lanes of a wave brought to one cross-lane operation.
struct Meeting {
  Bits values[64];
  Bits present, nonzero;  // a bit for each lane. One that has left the kernel is in neither
};

// Waits for the wave's other lanes, which must come with the same `operation`. The result lasts until the next call.
const Meeting& meet(char operation, Bits value);

// What `lane` brought. A lane that is not there gives all ones: NaN, or an index out of range.
Bits shuffle(char operation, Bits value, int lane);

enum class Accumulator { mfma, mmac };

// 16 x 16 x 16 on a wave of 64: adds the lane's four sums of A times B transposed. Each operand is four 16-bit floats.
void multiply_matrices(Accumulator layout, bool bf16, Bits a, Bits b, float* sums);

void block_barrier();

// Ends the launch, as a GPU's fault would.
[[noreturn]] void fail(const char* why);

}  // namespace simt
