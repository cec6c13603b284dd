// Attention's output, by a softmax that goes through the keys a tile at a time.
#pragma once

#include "attention.h"

template <class Stored>
class Forward : Pass<Stored> {
  using Base = Pass<Stored>;
  using Base::call, Base::width, Base::padded_length, Base::to_log2, Base::keys, Base::queries_t, Base::PAIR;
  using typename Base::Operand;

 public:
  using Base::Base;

  bool has_memory() const { return Base::has_memory() && values_t.data && scores.data && weights.data && output_t.data; }

  void run(int64_t row, int64_t head) {
    this->of_key(call.key, row, head).pack_along(keys, 0, padded_length);
    this->pack_all_transposed(values_t, this->of_key(call.value, row, head));
    for (int64_t start = 0; start < call.length; start += QUERIES) {
      this->pack_block_transposed(queries_t, this->of_query(call.query, row, head), start);
      attend(Sight(call, row, start));
      this->write_block_transposed(this->of_query(call.output, row, head), output_t, start);
      for (int query = 0; query < std::min<int64_t>(QUERIES, call.length - start); query++) {
        this->normalizers(row, head)[start + query] = top[query] + __builtin_log2f(total[query]);
      }
    }
  }

 private:
  Buffer values_t{width, padded_length / PAIR};
  Buffer scores{FORWARD_KEYS, QUERIES};
  Buffer weights{FORWARD_KEYS / PAIR, QUERIES};
  Buffer output_t{width, QUERIES};
  float top[QUERIES];    // each query's highest score so far, in log2
  float total[QUERIES];  // the sum of its weights, with 1 for that score

  void attend(const Sight& sight) {
    std::fill_n(top, QUERIES, -3e38f);  // finite, since a query may see nothing of the first tiles
    std::fill_n(total, QUERIES, 0.0f);
    for (int64_t key = sight.begin; key < sight.end; key += FORWARD_KEYS) {
      int count = std::min<int64_t>(FORWARD_KEYS, sight.end - key);
      bool has_output = key > sight.begin;
      multiply<Operand>(scores, keys.from(key), queries_t, count, QUERIES, width, false);
      for (int query = 0; query < QUERIES; query += LANES) {
        Floats shrink = weigh(sight, key, count, query);
        if (has_output) scale_output(query, shrink);
      }
      multiply<Operand>(output_t, values_t.from(0, key / PAIR), weights, width, QUERIES, count, has_output);
    }
    for (int query = 0; query < QUERIES; query += LANES) scale_output(query, 1.0f / load<Floats>(total + query));
  }

  // Turns a tile's scores into weights, for LANES queries. Gives the factor by which their earlier weights shrink.
  INLINE Floats weigh(const Sight& sight, int64_t first_key, int count, int query) {
    const Matrix scores = this->scores, weights = this->weights;  // copies stay in registers across the stores
    const float to_log2 = this->to_log2;
    auto score = [&](int key) { return sight.masked(load<Floats>(scores.at(key, query)), first_key + key, query); };

    Floats upper_top = filled(MINUS_INFINITY), lower_top = upper_top;
    for (int key = 0; key < count; key += 2) {
      upper_top = larger(upper_top, score(key));
      lower_top = larger(lower_top, score(key + 1));
    }
    Floats old_top = load<Floats>(top + query);
    Floats new_top = larger(old_top, larger(upper_top, lower_top) * to_log2);

    Floats sum = {};
    for (int key = 0; key < count; key += 2) {
      Floats upper = power_of_2<Stored>(score(key) * to_log2 - new_top);
      Floats lower = power_of_2<Stored>(score(key + 1) * to_log2 - new_top);
      store_across<Operand>(weights, key, query, upper, lower);
      sum += upper + lower;
    }
    Floats shrink = power_of_2<float>(old_top - new_top);
    store(top + query, new_top);
    store(total + query, load<Floats>(total + query) * shrink + sum);
    return shrink;
  }

  INLINE void scale_output(int query, Floats factor) {
    const Matrix output_t = this->output_t;
    for (int feature = 0, end = width; feature < end; feature++) {
      store(output_t.at(feature, query), load<Floats>(output_t.at(feature, query)) * factor);
    }
  }
};
