// Runs a kernel's threads as fibres of one host thread, a block at a time.
//
// Nothing runs in lockstep. A lane runs until it waits, and a wave runs until it reaches the block's barrier, so code
// that lacks a barrier reads too early or writes too late. The order of lanes, waves and blocks is reversed at random.
#include "scheduler.h"

#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <random>

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {
namespace {

constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = (65 << 10) + 64;  // not a power of two, or all stacks would share a few cache sets

// swapcontext makes a system call, so it only starts the fibres. These builtins switch in a few instructions.
using Context = void* [5];
Context host, entry_of[MAX_THREADS], paused[MAX_THREADS];

struct Wave { Bits alive, started, at_barrier; };

void (*kernel)(const void*);
alignas(64) char argument[4096];
char failure[200];
int lanes, wave_count, waves_visited;
bool reversed;
Wave waves[MAX_THREADS / 32], *wave;
Bits runnable;

// One is being filled while lanes still read the other.
Meeting meetings[2], *filling = meetings, *finished = meetings + 1;
char operation_met;
float products[16][16];

[[noreturn, gnu::noinline]] void jump(Context& to) { __builtin_longjmp(to, 1); }

float widen(unsigned short bits, bool bf16) {
  return bf16 ? __builtin_bit_cast(float, unsigned(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

Bits b_operands[64];

// Lane l holds row l % 16 of each operand, from column l / 16 * 4 on.
void find_products(bool bf16) {
  if (~finished->present) fail("a matrix instruction needs all 64 lanes");
  float a[16][16], b[16][16];
  for (int lane = 0; lane < 64; ++lane) {
    for (int v = 0; v < 4; ++v) {
      a[lane % 16][lane / 16 * 4 + v] = widen(finished->values[lane] >> 16 * v, bf16);
      b[lane / 16 * 4 + v][lane % 16] = widen(b_operands[lane] >> 16 * v, bf16);
    }
  }
  for (int m = 0; m < 16; ++m) {
    float row[16] = {};
    for (int k = 0; k < 16; ++k)
      for (int n = 0; n < 16; ++n) row[n] += a[m][k] * b[k][n];
    memcpy(products[m], row, sizeof row);
  }
}

constexpr char BF16_MATRICES = 'B', F16_MATRICES = 'F';

void finish_meeting() {
  if (wave->at_barrier) fail("deadlock: some lanes of a wave wait at the block's barrier, and others for those lanes");
  std::swap(filling, finished);
  filling->present = filling->nonzero = 0;
  runnable = finished->present;
  if (operation_met == BF16_MATRICES || operation_met == F16_MATRICES) find_products(operation_met == BF16_MATRICES);
}

// False once every thread of the block has left. Coming round to the first wave again opens the barrier.
bool enter_next_wave() {
  for (int tried = 0; tried < wave_count; ++tried) {
    const int turn = waves_visited++ % wave_count;
    wave = waves + (reversed ? wave_count - 1 - turn : turn);
    wave->at_barrier = 0;
    if ((runnable = wave->alive)) return true;
  }
  return false;
}

Context& next_thread() {
  if (!runnable && filling->present) finish_meeting();
  if (!runnable && !enter_next_wave()) return host;
  const int lane = reversed ? 63 - __builtin_clzll(runnable) : __builtin_ctzll(runnable);
  const bool started = wave->started >> lane & 1;
  runnable ^= 1ull << lane, wave->started |= 1ull << lane;
  threadIdx.x = (wave - waves) * lanes + lane;
  return (started ? paused : entry_of)[threadIdx.x];
}

// It jumps for itself, so that calls and returns stay paired for the branch predictor.
[[gnu::noinline]] void resume(Context& next) { __builtin_longjmp(next, 1); }

[[gnu::noinline]] void wait() {
  if (!__builtin_setjmp(paused[threadIdx.x])) resume(next_thread());
}

int lane() { return threadIdx.x & (lanes - 1); }

void fibre() {
  if (!__builtin_setjmp(entry_of[threadIdx.x])) jump(host);
  kernel(argument);
  wave->alive ^= 1ull << lane();
  jump(next_thread());
}

[[gnu::noinline]] void start_fibre(int thread) {
  static char stacks[MAX_THREADS][STACK_BYTES];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, STACK_BYTES};
  makecontext(&context, fibre, 0);
  threadIdx.x = thread;
  if (!__builtin_setjmp(host)) setcontext(&context);
}

[[gnu::noinline]] void run_block() {
  for (int w = 0; w < wave_count; ++w) waves[w] = {~0ull >> (64 - lanes)};
  waves_visited = runnable = filling->present = filling->nonzero = 0;
  if (!__builtin_setjmp(host)) jump(next_thread());
}

}  // namespace

void fail(const char* why) {
  snprintf(failure, sizeof failure, "%s (thread %u of block %u, %u)", why, threadIdx.x, blockIdx.x, blockIdx.y);
  jump(host);
}

const Meeting& meet(char operation, Bits value) {
  if (filling->present && operation != operation_met) fail("a wave's lanes are at different cross-lane operations");
  operation_met = operation;
  filling->values[lane()] = value;
  filling->present |= 1ull << lane();
  filling->nonzero |= Bits(value != 0) << lane();
  wait();
  return *finished;
}

Bits shuffle(char operation, Bits value, int source) {
  const Meeting& all = meet(operation, value);
  return all.present >> source & 1 ? all.values[source] : ~0ull;
}

void multiply_matrices(Accumulator layout, bool bf16, Bits a, Bits b, float* sums) {
  b_operands[lane()] = b;
  meet(bf16 ? BF16_MATRICES : F16_MATRICES, a);
  const int low = lane() % 16, high = lane() / 16;
  for (int v = 0; v < 4; ++v)
    sums[v] += layout == Accumulator::mfma ? products[4 * high + v][low] : products[low][high + 4 * v];
}

void block_barrier() {
  wave->at_barrier |= 1ull << lane();
  wait();
}

// `shared` is the memory of the kernel's __shared__ variables. Returns why the launch failed, or "".
extern "C" const char* simt_launch(void (*entry)(const void*), const char* packed, size_t packed_bytes, Dim3 grid,
                                   int threads, int wave_lanes, char* shared, size_t shared_bytes, unsigned seed) {
  if (threads % wave_lanes) return "the block is not whole waves, so it leaves lanes idle";
  for (static int fibres = 0; fibres < threads; ++fibres) start_fibre(fibres);
  memcpy(argument, packed, packed_bytes);
  kernel = entry, lanes = wave_lanes, wave_count = threads / lanes, failure[0] = 0;
  gridDim = grid, blockDim = {unsigned(threads), 1, 1};
  std::minstd_rand random(seed);
  const auto coin = [&] { return random() >> 8 & 1; };
  const bool last_first = coin();
  for (unsigned turn = 0, blocks = grid.x * grid.y * grid.z; turn < blocks && !failure[0]; ++turn) {
    const unsigned block = last_first ? blocks - 1 - turn : turn;
    blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y}, reversed = coin();
    memset(shared, 0xff, shared_bytes);
    run_block();
  }
  return failure;
}

}  // namespace simt
