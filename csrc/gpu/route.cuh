// A warp routes one token: scores, bias, grouped top-k, normalisation and scale.
//
// Each lane holds a run of consecutive experts and sorts it. The warp then merges the runs, taking the best
// head K times, so the lowest lane wins a tie and with it the lowest index.
//
// Config: Logit, B (of the bias), EXPERTS, TOP_K, GROUPS, KEPT_GROUPS, TOP2, HAS_BIAS, SCORING
// (`given` if scores and choices come as fp32), BY_LOGIT, REPLAY, ALIGNED (rows and bias, to 16 bytes).
#pragma once
#include "common.cuh"

constexpr bool SCORED = SCORING == Scoring::given, SOFTMAX = SCORING == Scoring::softmax;
constexpr int GROUP_SIZE = EXPERTS / GROUPS, GROUPS_PER_LANE = ceil_div(GROUPS, WARP_SIZE);
constexpr int LANES_PER_GROUP = power_of_two_within(WARP_SIZE / GROUPS);
constexpr int SPAN = ceil_div(GROUP_SIZE, LANES_PER_GROUP);  // a lane's share of one group
constexpr int RUN = SPAN * GROUPS_PER_LANE;
constexpr bool FULL = RUN * WARP_SIZE == EXPERTS;  // every lane's run is whole
// This score takes long enough that the chosen experts' are looked up, and not computed again.
constexpr bool KEEPS_SCORES = SCORING == Scoring::sqrtsoftplus && !BY_LOGIT && !REPLAY;
constexpr float LARGEST = 3.402823466e38f;

// Unsigned keys order as their floats do, so that one redux instruction finds a maximum. No float has key 0.
constexpr u32 INELIGIBLE = 0;

struct alignas(16) WarpMemory {
  u32 keys[WARP_SIZE][RUN];
  float scores[KEEPS_SCORES ? EXPERTS : 1];
  u32 group_keys[GROUPS];
};

INLINE float finite(float v) { return fminf(fmaxf(v, -LARGEST), LARGEST); }  // fmaxf drops a NaN

INLINE u32 key_of(float v) {
  const u32 bits = __float_as_uint(v + 0.0f);  // the sum turns -0 into 0
  return bits ^ (u32(int(bits) >> 31) | 0x80000000);
}

INLINE float float_of(u32 key) { return __uint_as_float(key ^ (u32(int(~key) >> 31) | 0x80000000)); }

struct Run {
  int first_group, first_expert, length;
  INLINE bool has(int i) const { return FULL || i < length; }
};

INLINE Run run_of(int lane) {
  const int group = lane / LANES_PER_GROUP * GROUPS_PER_LANE;
  const int first = group * GROUP_SIZE + lane % LANES_PER_GROUP * SPAN;
  return {group, first, min(RUN, min((group + GROUPS_PER_LANE) * GROUP_SIZE, EXPERTS) - first)};
}

template <class V> INLINE void load_run(const V* row, const Run& run, float (&values)[RUN]) {
  if constexpr (FULL && ALIGNED) {
    load_floats(row + run.first_expert, values);
  } else {
    UNROLL for (int i = 0; i < RUN; ++i) values[i] = run.has(i) ? to_float(row[run.first_expert + i]) : -LARGEST;
  }
}

// Rounds as the frameworks' `1 / (1 + exp(-x))` does, so that fused and unfused routing agree. A real division
// has a branch for extreme operands, which would make a lane's experts wait for each other.
INLINE float sigmoid(float x) {
  const float quarter = fmaf(expf(-x), 0.25f, 0.25f);  // scaled, so that its reciprocal is never subnormal
  const float estimate = quick_reciprocal(quarter);
  return fmaxf(0.25f * fmaf(estimate, fmaf(-quarter, estimate, 1.0f), estimate), 0.0f);  // drops an overflow's NaN
}

// softplus(x) is max(x, 0) + log(1 + e) with e = exp(-|x|). The polynomial is a minimax fit of log(1 + e) / e on
// [0, 1], within 4e-8. The QUICK form is within 1e-6 down to LEAST_QUICK_SCORE, and will do to choose below that.
constexpr float LEAST_QUICK_SCORE = 0x1p-10f;
template <bool QUICK> INLINE float sqrt_softplus(float x) {
  constexpr float TERMS[] = {0.00536481073f, -0.0300657401f, 0.0792044543f, -0.137537958f, 0.19153652f,
                             -0.24857163f, 0.333213225f, -0.49999648f, 1.0f};
  const float e = QUICK ? quick_exp2(fabsf(x) * -1.4426950408889634f) : expf(-fabsf(x));
  float ratio = TERMS[0];
  UNROLL for (int i = 1; i < 9; ++i) ratio = fmaf(ratio, e, TERMS[i]);
  const float softplus = fmaf(ratio, e, fmaxf(x, 0.0f));
  // Scaled by a power of 4, so that a subnormal keeps its root.
  return QUICK ? quick_sqrt(softplus) : quick_sqrt(softplus * 0x1p64f) * 0x1p-32f;
}

struct Scorer {
  float top, total;
  template <bool TO_CHOOSE = false> INLINE float of(float logit) const {
    if constexpr (SCORING == Scoring::sqrtsoftplus) {
      const float quick = sqrt_softplus<true>(logit);
      return TO_CHOOSE || quick >= LEAST_QUICK_SCORE ? quick : sqrt_softplus<false>(logit);
    }
    return SOFTMAX ? expf(logit - top) / total : sigmoid(logit);
  }
};

INLINE Scorer make_scorer(const Run& run, const float (&logits)[RUN]) {
  if constexpr (!SOFTMAX) return {};
  float top = -LARGEST, total = 0.0f;
  UNROLL for (int i = 0; i < RUN; ++i) top = fmaxf(top, logits[i]);
  top = float_of(__reduce_max_sync(ALL_LANES, key_of(top)));
  UNROLL for (int i = 0; i < RUN; ++i) total += run.has(i) ? expf(logits[i] - top) : 0.0f;
  return {top, warp_sum(total)};
}

// Sets `kept` for each of the lane's groups.
INLINE void choose_groups(WarpMemory& memory, const Run& run, const float (&choice)[RUN],
                          bool (&kept)[GROUPS_PER_LANE]) {
  u32 keys[GROUPS_PER_LANE];
  UNROLL for (int g = 0; g < GROUPS_PER_LANE; ++g) {
    float best = -LARGEST, second = -LARGEST;
    UNROLL for (int i = g * SPAN; i < (g + 1) * SPAN; ++i) {
      const float value = run.has(i) ? choice[i] : -LARGEST;
      second = fmaxf(second, fminf(best, value));
      best = fmaxf(best, value);
    }
    UNROLL for (int bit = 1; bit < LANES_PER_GROUP; bit *= 2) {
      const float other = __shfl_xor_sync(ALL_LANES, best, bit);
      second = fmaxf(fmaxf(second, __shfl_xor_sync(ALL_LANES, second, bit)), fminf(best, other));
      best = fmaxf(best, other);
    }
    keys[g] = key_of(TOP2 && GROUP_SIZE > 1 ? best + second : best);
    if (threadIdx.x % LANES_PER_GROUP == 0 && run.first_group + g < GROUPS)
      memory.group_keys[run.first_group + g] = keys[g];
  }
  __syncwarp();
  int better[GROUPS_PER_LANE] = {};
  _Pragma("unroll 8") for (int other = 0; other < GROUPS; ++other) {
    const u32 key = memory.group_keys[other];
    UNROLL for (int g = 0; g < GROUPS_PER_LANE; ++g) better[g] += key + (other < run.first_group + g) > keys[g];
  }
  UNROLL for (int g = 0; g < GROUPS_PER_LANE; ++g) kept[g] = better[g] < KEPT_GROUPS;
}

// Batcher's odd-even merge sort, best first. The compiler drops whatever only ranks past TOP_K need.
template <int MERGED = 1, int GAP = 1> INLINE void sort_keys(u32 (&keys)[RUN]) {
  if constexpr (MERGED < RUN) {
    UNROLL for (int i = GAP % MERGED; i + GAP < RUN; ++i) {
      if ((i - GAP % MERGED) % (2 * GAP) >= GAP || i / (2 * MERGED) != (i + GAP) / (2 * MERGED)) continue;
      const u32 larger = max(keys[i], keys[i + GAP]);
      keys[i + GAP] = min(keys[i], keys[i + GAP]);
      keys[i] = larger;
    }
    if constexpr (GAP > 1) sort_keys<MERGED, GAP / 2>(keys);
    else sort_keys<2 * MERGED, 2 * MERGED>(keys);
  }
}

// The expert in lane `owner`'s run that has `key`. Equal keys of one run win consecutive rounds, in order.
INLINE int find_expert(const WarpMemory& memory, int owner, u32 key) {
  const int lane = threadIdx.x % WARP_SIZE;
  const bool repeats = (key == __shfl_up_sync(ALL_LANES, key, 1)) & (owner == __shfl_up_sync(ALL_LANES, owner, 1));
  const LaneMask repeating = __ballot_sync(ALL_LANES, repeats && lane > 0 && lane < TOP_K);
  int earlier_wins = leading_zeros(~repeating << (WARP_SIZE - 1 - lane));
  Either<(RUN > 32), u64, u32>::type matches = 0;
  UNROLL for (int i = 0; i < RUN; ++i) matches |= decltype(matches)(memory.keys[owner][i] == key) << i;
  NO_UNROLL for (; earlier_wins > 0; --earlier_wins) matches &= matches - 1;
  return run_of(owner).first_expert + first_bit(matches) - 1;
}

// Lane k gets the k-th best expert, and lanes from TOP_K on get -1.
INLINE int choose_experts(WarpMemory& memory, const Run& run, const float (&choice)[RUN]) {
  const int lane = threadIdx.x % WARP_SIZE;
  bool kept[GROUPS_PER_LANE] = {true};
  if constexpr (GROUPS > 1) choose_groups(memory, run, choice, kept);

  // Keys are sorted without their indices, at a third of the cost, and the few winners are looked up after.
  u32 keys[RUN];
  UNROLL for (int i = 0; i < RUN; ++i)
    memory.keys[lane][i] = keys[i] = run.has(i) && kept[i / SPAN] ? key_of(choice[i]) : INELIGIBLE;
  sort_keys(keys);

  u32 won_key = 0;
  LaneMask won_by = 1;
  UNROLL for (int k = 0; k < TOP_K; ++k) {
    const u32 best = __reduce_max_sync(ALL_LANES, keys[0]);
    const LaneMask leaders = __ballot_sync(ALL_LANES, keys[0] == best);
    const bool wins = (leaders & ((LaneMask(2) << lane) - 1)) == lane_bit(lane);
    UNROLL for (int i = 0; i < RUN; ++i) keys[i] = !wins ? keys[i] : i + 1 < RUN ? keys[i + 1] : INELIGIBLE;
    if (lane == k) won_key = best, won_by = leaders;
  }
  __syncwarp();
  const int expert = find_expert(memory, first_bit(won_by) - 1, won_key);
  return lane < TOP_K ? expert : -1;
}

INLINE float normalize(const RouteParams& p, float weight) {
  if (p.divisor == KEEP_WEIGHTS) return weight;
  const float sum = warp_sum<1, TOP_K>(weight);
  const float divisor = p.divisor == DIVIDE_BY_SUM_PLUS_EPS ? sum + p.eps : fmaxf(sum, p.eps);
  return divisor == 0.0f ? 0.0f : weight / divisor;
}

// Lane k gets the token's slot k, and lanes from TOP_K on get an id of -1.
struct Routed { int id; float weight; };

INLINE Routed route_token(const RouteParams& p, WarpMemory& memory, i64 token, const Logit* logits) {
  const int lane = threadIdx.x % WARP_SIZE;
  const Run run = run_of(lane);
  float choice[RUN], bias[RUN];
  Scorer score;
  if constexpr (SCORED) load_run(p.choice + token * p.stride, run, choice);
  else load_run(logits, run, choice);
  if constexpr (HAS_BIAS) load_run((const B*)p.bias, run, bias);
  // `sigmoid` already gives infinities and NaN the scores of the ends of the range.
  UNROLL for (int i = 0; (SCORING != Scoring::sigmoid || BY_LOGIT) && i < RUN; ++i) choice[i] = finite(choice[i]);
  if constexpr (!SCORED) score = make_scorer(run, choice);
  if constexpr (!SCORED && !BY_LOGIT) {
    UNROLL for (int i = 0; i < RUN; ++i) {
      const float own = score.of<true>(choice[i]);
      if (KEEPS_SCORES && run.has(i)) memory.scores[run.first_expert + i] = own;
      choice[i] = HAS_BIAS ? finite(own + bias[i]) : own;
    }
  }

  int id = -1;
  if constexpr (!REPLAY) id = choose_experts(memory, run, choice);
  // An int64 id that does not fit must not wrap round into range.
  else if (lane < TOP_K) id = min(max(index_at(p.replay_ids, token * TOP_K + lane), -0x80000000ll), 0x7fffffffll);

  float weight = 0.0f;
  if (KEEPS_SCORES && id >= 0) weight = memory.scores[id];
  if (u32(id) < EXPERTS && weight < LEAST_QUICK_SCORE)
    weight = SCORED ? to_float(logits[id]) : score.of(finite(to_float(logits[id])));
  return {id, normalize(p, weight) * p.scale};
}
