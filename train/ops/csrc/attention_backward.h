// Attention's gradients. Each tile's probabilities are computed again, from the normalizers of the forward pass.
#pragma once

#include "attention.h"

template <class Stored>
class Backward : Pass<Stored> {
  using Base = Pass<Stored>;
  using Base::call, Base::width, Base::padded_length, Base::to_log2, Base::keys, Base::queries_t, Base::PAIR;
  using typename Base::Operand;

 public:
  using Base::Base;

  bool has_memory() const {
    for (const Buffer* buffer : {&values, &keys_t, &key_grads, &value_grads, &queries, &output_grads, &output_grads_t,
                                 &query_grads_t, &scores, &weight_grads, &weights, &score_grads, &score_grads_across}) {
      if (!buffer->data) return false;
    }
    return Base::has_memory();
  }

  void run(int64_t row, int64_t head) {
    auto key = this->of_key(call.key, row, head);
    auto query = this->of_query(call.query, row, head);
    auto output_grad = this->of_query(call.output_grad, row, head);
    key.pack_along(keys, 0, padded_length);
    this->pack_all_transposed(keys_t, key);
    this->of_key(call.value, row, head).pack_along(values, 0, padded_length);

    for (int64_t start = 0; start < call.length; start += QUERIES) {
      query.pack_across(queries, start, QUERIES);
      output_grad.pack_across(output_grads, start, QUERIES);
      this->pack_block_transposed(queries_t, query, start);
      this->pack_block_transposed(output_grads_t, output_grad, start);
      recall_softmax(row, head, start);
      // No earlier query has seen this block's keys.
      std::fill(key_grads.at(start), key_grads.at(start + QUERIES), 0);
      std::fill(value_grads.at(start), value_grads.at(start + QUERIES), 0);
      differentiate(Sight(call, row, start));
      this->write_block_transposed(this->of_query(call.query_grad, row, head), query_grads_t, start);
    }
    this->of_query(call.key_grad, row, head).write(key_grads, 0, call.length);
    this->of_query(call.value_grad, row, head).write(value_grads, 0, call.length);
  }

 private:
  // Of the whole head.
  Buffer values{padded_length, width / PAIR};
  Buffer keys_t{width, padded_length / PAIR};
  Buffer key_grads{padded_length, width};
  Buffer value_grads{padded_length, width};
  // Of a block of queries.
  Buffer queries{QUERIES / PAIR, width};
  Buffer output_grads{QUERIES / PAIR, width};
  Buffer output_grads_t{width / PAIR, QUERIES};
  Buffer query_grads_t{width, QUERIES};
  float normalizer[QUERIES];
  float mean_weight_grad[QUERIES];  // under the softmax, which equals output . output_grad
  // Of a tile.
  Buffer scores{BACKWARD_KEYS, QUERIES};
  Buffer weight_grads{BACKWARD_KEYS, QUERIES};
  Buffer weights{BACKWARD_KEYS, QUERIES / PAIR};
  Buffer score_grads{BACKWARD_KEYS, QUERIES / PAIR};
  Buffer score_grads_across{BACKWARD_KEYS / PAIR, QUERIES};

  void recall_softmax(int64_t row, int64_t head, int64_t start) {
    auto output = this->of_query(call.output, row, head);
    auto output_grad = this->of_query(call.output_grad, row, head);
    for (int query = 0; query < QUERIES; query++) {
      int64_t token = start + query;
      Floats products = {};
      for (int feature = 0; feature < width; feature += LANES) {
        products += output.read(token, feature) * output_grad.read(token, feature);
      }
      mean_weight_grad[query] = sum_of(products);
      normalizer[query] = token < call.length ? this->normalizers(row, head)[token] : 0;
    }
  }

  void differentiate(const Sight& sight) {
    for (int64_t key = sight.begin; key < sight.end; key += BACKWARD_KEYS) {
      int count = std::min<int64_t>(BACKWARD_KEYS, sight.end - key);
      multiply<Operand>(scores, keys.from(key), queries_t, count, QUERIES, width, false);
      multiply<Operand>(weight_grads, values.from(key), output_grads_t, count, QUERIES, width, false);
      for (int query = 0; query < QUERIES; query += LANES) through_softmax(sight, key, count, query);
      multiply<Operand>(value_grads.from(key), weights, output_grads, count, width, QUERIES, true);
      multiply<Operand>(key_grads.from(key), score_grads, queries, count, width, QUERIES, true);
      Matrix seen_keys_t = keys_t.from(0, key / PAIR);
      multiply<Operand>(query_grads_t, seen_keys_t, score_grads_across, width, QUERIES, count, key > sight.begin);
    }
  }

  // A tile's weights and the gradients of its scores, for LANES queries.
  INLINE void through_softmax(const Sight& sight, int64_t first_key, int count, int query) {
    // Copies stay in registers across the stores.
    const Matrix scores = this->scores, weight_grads = this->weight_grads, weights = this->weights;
    const Matrix score_grads = this->score_grads, score_grads_across = this->score_grads_across;
    const Floats log_total = load<Floats>(normalizer + query), mean = load<Floats>(mean_weight_grad + query);
    const float to_log2 = this->to_log2, scale = call.scale;
    for (int even = 0; even < count; even += 2) {
      Floats grads[2];
      UNROLLED for (int n = 0; n < 2; n++) {
        int key = even + n;
        Floats score = sight.masked(load<Floats>(scores.at(key, query)), first_key + key, query);
        Floats weight = power_of_2<Stored>(score * to_log2 - log_total);
        grads[n] = weight * (load<Floats>(weight_grads.at(key, query)) - mean) * scale;
        store_along<Operand>(weights, key, query, weight);
        store_along<Operand>(score_grads, key, query, grads[n]);
      }
      store_across<Operand>(score_grads_across, even, query, grads[0], grads[1]);
    }
  }
};
