// The CPU's widest vectors, in the notation that GCC and Clang share, so that one source serves AVX-512, AVX2 and NEON.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

using Word = uint32_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = Word __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));

// The upper half of a float's bits.
struct Bf16 {
  uint16_t bits;
};

constexpr float MINUS_INFINITY = -__builtin_inff();
constexpr float LOG2_E = 1.44269504089f;

template <class Value>
INLINE Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
INLINE void store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats filled(float value) { return value - Floats{}; }

INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

INLINE float sum_of(Floats values) {
  float sum = 0;
  UNROLLED for (int lane = 0; lane < LANES; lane++) sum += values[lane];
  return sum;
}

INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

INLINE Floats load_floats(const float* from) { return load<Floats>(from); }

INLINE Floats load_floats(const Bf16* from) {
#if defined(__AVX512BF16__)  // GCC would widen each half of the vector apart
  return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
#else
  return (Floats)(__builtin_convertvector(load<Halves>(from), Words) << 16);
#endif
}

INLINE void store_floats(float* to, Floats values) { store(to, values); }

// Rounds to the nearest, and ties to even. NaN stays NaN.
INLINE void store_floats(Bf16* to, Floats values) {
#if defined(__AVX512BF16__)
  store(to, _mm512_cvtneps_pbh(values));
#else
  Words bits = (Words)values;
  Words rounded = values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  store(to, __builtin_convertvector(rounded >> 16, Halves));
#endif
}

// 2 to the power of x, for x up to 127, as exactly as `Result` can hold it. NaN stays NaN.
// Far below 0 it is exactly 0: that is how a mask cuts, and subnormal numbers would slow all that follows.
template <class Result>
INLINE Floats power_of_2(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves the nearest integer's exponent bits in the mantissa
  Floats rounded = x + ROUNDER;
  Floats whole_power = (Floats)((Words)rounded << 23);
  Floats f = x - (rounded - ROUNDER);
  // Least-squares fits of 2^f from -0.5 to 0.5, off by about 1e-4 and 1e-7 of it.
  Floats rest;
  if constexpr (sizeof(Result) == 2) {
    rest = 1.0f + f * (0.693368689f + f * (0.24221838f + f * 0.0545928281f));
  } else {
    Floats higher_terms = 0.0555089306f + f * (0.00967170722f + f * 0.00132186773f);
    rest = 1.0f + f * (0.693146856f + f * (0.240222379f + f * higher_terms));
  }
  return x < -80.0f ? Floats{} : whole_power * rest;
}

// The lanes of a and b in turn, from lane `FIRST` on.
template <int FIRST, int... LANE>
INLINE Words zip(Words a, Words b, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (FIRST + LANE / 2 + LANE % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Words{(FIRST + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

// Zipping a square's upper rows with its lower ones, log2(LANES) times over, transposes it.
INLINE void transpose_square(Words (&rows)[LANES]) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    Words zipped[LANES];
    UNROLLED for (int row = 0; row < LANES / 2; row++) {
      zipped[2 * row] = zip<0>(rows[row], rows[row + LANES / 2], lanes);
      zipped[2 * row + 1] = zip<LANES / 2>(rows[row], rows[row + LANES / 2], lanes);
    }
    UNROLLED for (int row = 0; row < LANES; row++) rows[row] = zipped[row];
  }
}
