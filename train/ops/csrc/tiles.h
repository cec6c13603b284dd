// Matmuls of small matrices that lie in the cache, summed in fp32: on AMX, AVX-512's bf16 units, or plain vectors.
//
// The bf16 units multiply pairs of numbers along the summed dimension. So an operand is a matrix of 32-bit words, each
// holding one float or two bf16 numbers, and all else is the same for both formats.
#pragma once

#include <cstdlib>
#include <type_traits>

#include "vectors.h"

#if defined(__AMX_BF16__) && defined(__AVX512BF16__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#define HAS_AMX
#endif

// What the matmuls take, for tensors of `Stored` numbers.
#if defined(__AVX512BF16__)
template <class Stored>
using OperandFor = Stored;
#else
template <class Stored>
using OperandFor = float;
#endif

template <class Operand>
constexpr int PER_WORD = sizeof(Word) / sizeof(Operand);

// Every size of a matmul, counted in numbers, is a multiple of this.
constexpr int TILE = 32;

// A view of rows of words. Floats are words too.
struct Matrix {
  Word* data;
  int64_t stride;

  Word* at(int64_t row, int64_t column = 0) const { return data + row * stride + column; }
  Matrix from(int64_t row, int64_t column = 0) const { return {at(row, column), stride}; }
};

// A matrix with memory of its own. Check `data`: an exception could not leave a parallel region.
struct Buffer : Matrix {
  Buffer(int64_t rows, int64_t columns) {
    constexpr int LINE = 64 / sizeof(Word);
    // Long rows that lie a power of two apart would evict each other from the cache.
    stride = (columns + LINE - 1) / LINE * LINE + (columns > 128 ? LINE : 0);
    data = static_cast<Word*>(std::aligned_alloc(64, rows * stride * sizeof(Word)));
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { std::free(data); }
};

// `rows` and `columns` are those of `from`, in words.
inline void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += LANES) {
    for (int64_t column = 0; column < columns; column += LANES) {
      Words square[LANES];
      UNROLLED for (int n = 0; n < LANES; n++) square[n] = load<Words>(from.at(row + n, column));
      transpose_square(square);
      UNROLLED for (int n = 0; n < LANES; n++) store(to.at(column + n, row), square[n]);
    }
  }
}

// Stores LANES numbers of a row, for a matmul that sums along the row.
template <class Operand>
INLINE void store_along(Matrix to, int64_t row, int64_t column, Floats values) {
  store_floats(reinterpret_cast<Operand*>(to.at(row)) + column, values);
}

// Stores LANES numbers of an even row and of the next, for a matmul that sums down the columns.
template <class Operand>
INLINE void store_across(Matrix to, int64_t row, int64_t column, Floats upper, Floats lower) {
  if constexpr (std::is_same_v<Operand, float>) {
    store(to.at(row, column), upper);
    store(to.at(row + 1, column), lower);
  } else {
#if defined(__AVX512BF16__)
    Words in_turn = (Words)lane_numbers() * 0x10001 + (LANES << 16);
    __m512i both = (__m512i)_mm512_cvtne2ps_pbh(lower, upper);
    store(to.at(row / 2, column), _mm512_permutexvar_epi16((__m512i)in_turn, both));
#endif
  }
}

template <class Operand>
INLINE Floats multiply_add(Floats sums, Word left, Words right) {
  Words spread = left + Words{};
#if defined(__AVX512BF16__)
  if constexpr (std::is_same_v<Operand, Bf16>) return _mm512_dpbf16_ps(sums, (__m512bh)spread, (__m512bh)right);
#endif
  return sums + (Floats)spread * (Floats)right;
}

template <class Operand>
void multiply_by_vectors(Matrix sums, Matrix left, Matrix right, int rows, int columns, int words, bool adds) {
  constexpr int ROWS = LANES == 16 ? 8 : 4;  // two vectors of sums for each take half of the registers
  for (int column = 0; column < columns; column += 2 * LANES) {
    for (int row = 0; row < rows; row += ROWS) {
      Floats first[ROWS], second[ROWS];
      UNROLLED for (int n = 0; n < ROWS; n++) {
        first[n] = adds ? load<Floats>(sums.at(row + n, column)) : Floats{};
        second[n] = adds ? load<Floats>(sums.at(row + n, column + LANES)) : Floats{};
      }
      for (int word = 0; word < words; word++) {
        Words first_right = load<Words>(right.at(word, column));
        Words second_right = load<Words>(right.at(word, column + LANES));
        UNROLLED for (int n = 0; n < ROWS; n++) {
          first[n] = multiply_add<Operand>(first[n], *left.at(row + n, word), first_right);
          second[n] = multiply_add<Operand>(second[n], *left.at(row + n, word), second_right);
        }
      }
      UNROLLED for (int n = 0; n < ROWS; n++) {
        store(sums.at(row + n, column), first[n]);
        store(sums.at(row + n, column + LANES), second[n]);
      }
    }
  }
}

#if defined(HAS_AMX)
// Linux lends the tile registers only to a process that asks, and an old kernel or a sandbox refuses.
inline const bool AMX_IS_LENT = syscall(SYS_arch_prctl, /*ARCH_REQ_XCOMP_PERM*/ 0x1023, /*XTILEDATA*/ 18) == 0;

// Sets this thread's eight tile registers to 16 x 16 words, for as long as it lives.
struct TileRegisters {
  TileRegisters() {
    alignas(64) static constexpr struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    if (AMX_IS_LENT) _tile_loadconfig(&shapes);
  }
  ~TileRegisters() {
    if (AMX_IS_LENT) _tile_release();
  }
};

// Registers 0 to 3 hold a 2 x 2 block of sums, 4 and 5 its left operands, and 6 and 7 its right ones.
inline void multiply_by_amx(Matrix sums, Matrix left, Matrix right, int rows, int columns, int words, bool adds) {
  asm volatile("" ::: "memory");  // GCC does not know that tile instructions touch memory
  for (int row = 0; row < rows; row += 32) {
    for (int column = 0; column < columns; column += 32) {
      if (adds) {
        _tile_loadd(0, sums.at(row, column), 4 * sums.stride);
        _tile_loadd(1, sums.at(row, column + 16), 4 * sums.stride);
        _tile_loadd(2, sums.at(row + 16, column), 4 * sums.stride);
        _tile_loadd(3, sums.at(row + 16, column + 16), 4 * sums.stride);
      } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
      }
      for (int word = 0; word < words; word += 16) {
        _tile_loadd(4, left.at(row, word), 4 * left.stride);
        _tile_loadd(6, right.at(word, column), 4 * right.stride);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, right.at(word, column + 16), 4 * right.stride);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, left.at(row + 16, word), 4 * left.stride);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      _tile_stored(0, sums.at(row, column), 4 * sums.stride);
      _tile_stored(1, sums.at(row, column + 16), 4 * sums.stride);
      _tile_stored(2, sums.at(row + 16, column), 4 * sums.stride);
      _tile_stored(3, sums.at(row + 16, column + 16), 4 * sums.stride);
    }
  }
  asm volatile("" ::: "memory");
}
#else
struct TileRegisters {};
#endif

// sums = left @ right, or += with `adds`, for a left of [rows, depth] and a right of [depth, columns].
// The left one was stored along its rows, and the right one across them. The thread holds `TileRegisters`.
template <class Operand>
void multiply(Matrix sums, Matrix left, Matrix right, int rows, int columns, int depth, bool adds) {
  int words = depth / PER_WORD<Operand>;
#if defined(HAS_AMX)
  if (std::is_same_v<Operand, Bf16> && AMX_IS_LENT) {
    return multiply_by_amx(sums, left, right, rows, columns, words, adds);
  }
#endif
  multiply_by_vectors<Operand>(sums, left, right, rows, columns, words, adds);
}
