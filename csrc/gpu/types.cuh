// The element types and small helpers that everything else builds on. No toolkit header is needed for any of it.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e8m0 { u8 bits; };
struct nibbles { u8 bits; };  // two 4-bit values, the earlier one low

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <bool FIRST, class A, class B> struct Either { using type = B; };
template <class A, class B> struct Either<true, A, B> { using type = A; };

INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE constexpr int smaller(int a, int b) { return a < b ? a : b; }
INLINE constexpr int larger(int a, int b) { return a > b ? a : b; }
INLINE constexpr int power_of_two_within(int n) { return n < 2 ? 1 : 2 * power_of_two_within(n / 2); }

enum class Scoring { given, softmax, sigmoid, sqrtsoftplus };
enum class WeightAt { output, activation, input };
enum class Activation { none, silu, gelu, gelu_tanh, clamped_silu, limited_silu, capped_silu, relu2 };
