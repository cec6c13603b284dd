// FlashAttention's algorithm (Dao et al. 2022) for a CPU. Query t sees the keys from first[t] to t, which covers causal
// masks, windows and isolated documents. Scores exist one tile at a time, and tiles that nobody sees are skipped.
//
// A tile has a key in each row and a query in each lane, so the softmax's sums and maxima never cross lanes. A thread
// takes a whole head and adds in a fixed order, so the result does not depend on the number of threads.
#pragma once

#include <algorithm>

#include "tiles.h"

constexpr int QUERIES = 64;  // of a tile
constexpr int FORWARD_KEYS = 128;
constexpr int BACKWARD_KEYS = 64;  // fewer, since that pass holds five tiles at once

// A tensor of [sequences, tokens, heads, width]. Its last dimension is contiguous.
struct Heads {
  void* data;
  int64_t row_stride, token_stride, head_stride;
};

// tiled_attention.py mirrors this.
struct AttentionCall {
  int64_t rows, length, heads, key_heads, width;
  double scale;
  const int32_t* first;  // [sequences, length]
  float* normalizers;    // [sequences, heads, length]: log2 of each softmax's denominator
  Heads query, key, value, output;
  Heads output_grad, query_grad, key_grad, value_grad;  // each has a head for every query head
};

// One head of one sequence, and the ways to bring its tokens into tiles and back.
template <class Stored>
class Head {
 public:
  using Operand = OperandFor<Stored>;

  Head(const AttentionCall& call, const Heads& tensor, int64_t row, int64_t head)
      : data(static_cast<Stored*>(tensor.data) + row * tensor.row_stride + head * tensor.head_stride),
        stride(tensor.token_stride),
        length(call.length),
        width(call.width) {}

  // Tokens past the end read as 0.
  INLINE Floats read(int64_t token, int feature) const {
    return token < length ? load_floats(data + token * stride + feature) : Floats{};
  }

  // [tokens, width], for a matmul that sums over features.
  void pack_along(Matrix to, int64_t start, int64_t count) const {
    for (int64_t token = 0; token < count; token++) {
      prefetch(start + token);
      for (int feature = 0; feature < width; feature += LANES) {
        store_along<Operand>(to, token, feature, read(start + token, feature));
      }
    }
  }

  // [tokens, width], for a matmul that sums over tokens.
  void pack_across(Matrix to, int64_t start, int64_t count) const {
    for (int64_t token = 0; token < count; token += 2) {
      prefetch(start + token);
      prefetch(start + token + 1);
      for (int feature = 0; feature < width; feature += LANES) {
        store_across<Operand>(to, token, feature, read(start + token, feature), read(start + token + 1, feature));
      }
    }
  }

  // From [tokens, width] in fp32.
  void write(Matrix from, int64_t start, int64_t count) const {
    for (int64_t token = 0; token < std::min(count, length - start); token++) {
      prefetch(start + token);
      for (int feature = 0; feature < width; feature += LANES) {
        store_floats(data + (start + token) * stride + feature, load<Floats>(from.at(token, feature)));
      }
    }
  }

 private:
  // A head's tokens lie too far apart for the hardware to foresee the next.
  INLINE void prefetch(int64_t token) const {
    constexpr int AHEAD = 16;
    for (int feature = 0; feature < width; feature += 64 / sizeof(Stored)) {
      __builtin_prefetch(data + std::min(token + AHEAD, length - 1) * stride + feature);
    }
  }

  Stored* data;
  int64_t stride, length;
  int width;
};

// The keys that a block of queries sees.
class Sight {
 public:
  int64_t begin, end;  // whole tiles, which hold them all

  Sight(const AttentionCall& call, int64_t row, int64_t start) : start(start) {
    const int32_t* of_row = call.first + row * call.length;
    for (int64_t query = start; query < start + QUERIES; query++) {
      // Whatever it is given, a query sees itself, and nothing outside the sequence.
      first[query - start] = std::clamp<int64_t>(of_row[std::min(query, call.length - 1)], 0, query);
    }
    begin = *std::min_element(first, first + QUERIES) / TILE * TILE;
    end = start + QUERIES;
    latest_first = *std::max_element(first, first + QUERIES);
  }

  // A key's scores for LANES queries of the block, with minus infinity where it is hidden.
  INLINE Floats masked(Floats scores, int32_t key, int query) const {
    if (key >= latest_first && key <= start + query) return scores;
    Ints queries = lane_numbers() + static_cast<int32_t>(start + query);
    Floats causal = key <= queries ? scores : filled(MINUS_INFINITY);
    return key >= load<Ints>(first + query) ? causal : filled(MINUS_INFINITY);
  }

 private:
  int64_t start;
  int32_t first[QUERIES], latest_first;
};

// What both passes need. A thread keeps one for all the heads that it takes.
template <class Stored>
struct Pass {
  using Operand = OperandFor<Stored>;
  static constexpr int PAIR = PER_WORD<Operand>;

  const AttentionCall& call;
  const int width = call.width;
  const int64_t padded_length = (call.length + QUERIES - 1) / QUERIES * QUERIES;
  const float to_log2 = call.scale * LOG2_E;  // turns a score into a power of 2
  TileRegisters registers;
  Buffer keys{padded_length, width / PAIR};
  Buffer queries_t{width / PAIR, QUERIES};  // _t marks a transpose
  Buffer staging{QUERIES, width};

  explicit Pass(const AttentionCall& call) : call(call) {}

  bool has_memory() const { return keys.data && queries_t.data && staging.data; }

  Head<Stored> of_query(const Heads& tensor, int64_t row, int64_t head) const { return {call, tensor, row, head}; }

  Head<Stored> of_key(const Heads& tensor, int64_t row, int64_t head) const {
    return {call, tensor, row, head / (call.heads / call.key_heads)};
  }

  float* normalizers(int64_t row, int64_t head) const {
    return call.normalizers + (row * call.heads + head) * call.length;
  }

  // A block of tokens as [width, QUERIES], the right operand of a sum over features.
  void pack_block_transposed(Matrix to, const Head<Stored>& from, int64_t start) {
    from.pack_along(staging, start, QUERIES);
    transpose(to, staging, QUERIES, width / PAIR);
  }

  // All tokens as [width, tokens], the left operand of a sum over tokens.
  void pack_all_transposed(Matrix to, const Head<Stored>& from) {
    for (int64_t start = 0; start < padded_length; start += QUERIES) {
      from.pack_across(staging, start, QUERIES);
      transpose(to.from(0, start / PAIR), staging, QUERIES / PAIR, width);
    }
  }

  void write_block_transposed(const Head<Stored>& to, Matrix from, int64_t start) {
    transpose(staging, from, width, QUERIES);
    to.write(staging, start, QUERIES);
  }
};
