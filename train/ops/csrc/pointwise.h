// The steps between a block's matmuls, each in one pass over memory and in fp32: RMSNorm, RoPE and SwiGLU.
#pragma once

#include <algorithm>

#include "vectors.h"

constexpr int TOKENS_PER_TASK = 64;  // pointwise.py mirrors this

// A tensor of [tokens, heads, width]. Its last dimension is contiguous.
struct Rows {
  void* data;
  int64_t token_stride, head_stride;
};

// pointwise.py mirrors this.
struct PointwiseCall {
  int64_t tokens, heads, width;
  Rows input, output, output_grad;  // a backward pass writes the input's gradient to `output`
  // RMSNorm
  double epsilon;
  const float* gain;  // [width], or null
  float* gain_grads;  // [tasks, width], all 0 at first, so that the threads do not change the order of a sum; or null
  // RoPE
  const float *cos, *sin;  // [positions, pairs]; the tokens go through the positions over and over
  int64_t positions, pairs;
  double turn;  // 1, or -1 to turn back
};

// Up to LANES numbers, where a row may end within a vector. The other lanes read as 0.
struct Span {
  int64_t start, count;

  template <class Stored>
  INLINE Floats read(const Stored* row) const {
    if (count == LANES) return load_floats(row + start);
    Stored part[LANES] = {};
    std::copy_n(row + start, count, part);
    return load_floats(part);
  }

  template <class Stored>
  INLINE void write(Stored* row, Floats values) const {
    if (count == LANES) return store_floats(row + start, values);
    Stored part[LANES];
    store_floats(part, values);
    std::copy_n(part, count, row + start);
  }
};

template <class Work>
INLINE void for_spans(int64_t width, Work work) {
  int64_t start = 0;
  for (; start + LANES <= width; start += LANES) work(Span{start, LANES});
  if (start < width) work(Span{start, width - start});
}

#define OVER(span) [&](Span span) __attribute__((always_inline))

// One head of one token.
template <class Stored>
struct Row {
  const PointwiseCall& call;
  int64_t token, head;
  const int64_t width = call.width;
  const Stored* const input = in(call.input);
  const Stored* const output_grad = in(call.output_grad);
  Stored* const output = in(call.output);
  const float* const gain = call.gain;

  INLINE void normalize() const {
    Floats squares = {};
    for_spans(width, OVER(span) { squares += span.read(input) * span.read(input); });
    float factor = inverse_rms(squares);
    for_spans(width, OVER(span) { span.write(output, with_gain(span, span.read(input) * factor)); });
  }

  INLINE void normalize_backward() const {
    Floats squares = {}, products = {};
    for_spans(width, OVER(span) {
      squares += span.read(input) * span.read(input);
      products += span.read(input) * with_gain(span, span.read(output_grad));
    });
    float factor = inverse_rms(squares);
    float along_input = sum_of(products) * factor / width;  // the part of the gradient that the norm takes out
    float* gain_grad = call.gain_grads ? call.gain_grads + token / TOKENS_PER_TASK * width : nullptr;
    for_spans(width, OVER(span) {
      Floats normalized = span.read(input) * factor, grad = span.read(output_grad);
      span.write(output, (with_gain(span, grad) - normalized * along_input) * factor);
      if (gain_grad) span.write(gain_grad, span.read(gain_grad) + grad * normalized);
    });
  }

  // Turns feature j with feature j + pairs, and copies those that are left.
  INLINE void rotate() const {
    const int64_t pairs = call.pairs, angles = token % call.positions * pairs;
    const float *cos = call.cos + angles, *sin = call.sin + angles, turn = call.turn;
    for_spans(pairs, OVER(span) {
      Floats first = span.read(input), second = span.read(input + pairs);
      Floats cosine = span.read(cos), sine = span.read(sin) * turn;
      span.write(output, first * cosine - second * sine);
      span.write(output + pairs, second * cosine + first * sine);
    });
    std::copy(input + 2 * pairs, input + width, output + 2 * pairs);
  }

  // The input holds the gates, and then as many values.
  INLINE void swiglu() const {
    const int64_t half = width / 2;
    for_spans(half, OVER(span) {
      Floats gate = span.read(input);
      span.write(output, gate * sigmoid(gate) * span.read(input + half));
    });
  }

  INLINE void swiglu_backward() const {
    const int64_t half = width / 2;
    for_spans(half, OVER(span) {
      Floats gate = span.read(input), share = sigmoid(gate), grad = span.read(output_grad) * share;
      span.write(output, grad * span.read(input + half) * (1.0f + gate * (1.0f - share)));
      span.write(output + half, grad * gate);
    });
  }

  INLINE Stored* in(const Rows& tensor) const {
    return static_cast<Stored*>(tensor.data) + token * tensor.token_stride + head * tensor.head_stride;
  }

  INLINE float inverse_rms(Floats squares) const {
    return 1 / __builtin_sqrtf(sum_of(squares) / width + static_cast<float>(call.epsilon));
  }

  INLINE Floats with_gain(Span span, Floats values) const { return gain ? values * span.read(gain) : values; }

  static INLINE Floats sigmoid(Floats x) {
    Floats exponent = x * -LOG2_E;
    return 1.0f / (1.0f + power_of_2<Stored>(exponent > 80.0f ? filled(80) : exponent));
  }
};

template <class Stored, void (Row<Stored>::*STEP)() const>
bool by_token(const PointwiseCall& call, int threads) {
  constexpr int64_t WORTH_THREADS = 1 << 15;
  bool is_large = call.tokens * call.heads * call.width >= WORTH_THREADS;
#pragma omp parallel for num_threads(threads) if (is_large)
  for (int64_t first = 0; first < call.tokens; first += TOKENS_PER_TASK) {
    for (int64_t token = first; token < std::min(first + TOKENS_PER_TASK, call.tokens); token++) {
      for (int64_t head = 0; head < call.heads; head++) (Row<Stored>{call, token, head}.*STEP)();
    }
  }
  return true;
}
