// Cross-entropy and its gradient, computed in fp32. Each row of logits is read once, and its gradient takes its place.
#pragma once

#include <algorithm>

#include "tiles.h"

// cross_entropy.py mirrors this.
struct CrossEntropyCall {
  int64_t rows, columns, row_stride;
  int64_t real_columns;  // the others are padding
  void* logits;
  const float* offsets;    // one for each real column, or null
  const int64_t* targets;  // a negative one is ignored
  float* losses;
};

template <class Stored>
class CrossEntropy {
 public:
  explicit CrossEntropy(const CrossEntropyCall& call) : call(call) {}

  bool has_memory() const { return buffer.data; }

  void run(int64_t row) {
    Stored* logits = static_cast<Stored*>(call.logits) + row * call.row_stride;
    int64_t target = call.targets[row];
    if (target < 0 || target >= real) {
      call.losses[row] = target < 0 ? 0 : __builtin_nanf("");
      std::fill(logits, logits + call.columns, Stored{});
      return;
    }
    float top = read(logits);
    float margin = top - values[target];
    float total = exponentiate(top, logits + call.row_stride);
    call.losses[row] = margin + __builtin_logf(total);
    values[target] -= total;
    write(logits, 1 / total);
  }

 private:
  const CrossEntropyCall& call;
  const int64_t real = call.real_columns;
  const int64_t whole = real / LANES * LANES;  // the columns that fill vectors
  Buffer buffer{1, whole + LANES};
  float* const values = reinterpret_cast<float*>(buffer.data);

  // Brings a row into `values`, and gives its highest logit.
  float read(const Stored* logits) {
    float* const values = this->values;  // copies stay in registers across the stores
    const float* const offsets = call.offsets;

    Stored tail[LANES] = {};
    std::copy(logits + whole, logits + real, tail);
    Floats tops = load_floats(tail);
    for (int lane = 0; lane < LANES; lane++) {
      tops[lane] = whole + lane >= real ? MINUS_INFINITY : tops[lane] + (offsets ? offsets[whole + lane] : 0);
    }
    store(values + whole, tops);

    for (int64_t column = 0, end = whole; column < end; column += LANES) {
      Floats some = load_floats(logits + column);
      if (offsets) some += load<Floats>(offsets + column);
      store(values + column, some);
      tops = larger(tops, some);
    }
    float top = tops[0];
    for (int lane = 1; lane < LANES; lane++) top = std::max(top, tops[lane]);
    return top;
  }

  // Gives the sum. The memory is idle meanwhile, so it fetches the next row.
  float exponentiate(float top, const Stored* next_row) {
    float* const values = this->values;
    Floats sums = {};
    for (int64_t column = 0, end = whole; column <= end; column += LANES) {
      __builtin_prefetch(next_row + column, /*to write*/ 1, /*into the second level*/ 2);
      Floats some = power_of_2<float>((load<Floats>(values + column) - top) * LOG2_E);
      store(values + column, some);
      sums += some;
    }
    return sum_of(sums);
  }

  void write(Stored* gradient, float factor) {
    const float* const values = this->values;
    for (int64_t column = 0, end = whole; column < end; column += LANES) {
      store_floats(gradient + column, load<Floats>(values + column) * factor);
    }
    Stored tail[LANES];
    store_floats(tail, load<Floats>(values + whole) * factor);
    std::copy(tail, tail + real - whole, gradient + whole);
    std::fill(gradient + real, gradient + call.columns, Stored{});
  }
};
