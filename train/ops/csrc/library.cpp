// The functions that library.py calls. Each gives false if it ran out of memory.
#include "attention_backward.h"
#include "attention_forward.h"
#include "cross_entropy.h"
#include "pointwise.h"

// Shares out tasks, `batch` at a time, over threads that each keep one Worker.
template <class Worker, class Call, class Work>
static bool share_out(const Call& call, int64_t tasks, int batch, int threads, Work work) {
  bool has_memory = true;
#pragma omp parallel num_threads(threads) reduction(&& : has_memory)
  {
    Worker worker(call);
    has_memory = worker.has_memory();
#pragma omp for schedule(dynamic, batch)
    for (int64_t task = 0; task < tasks; task++) {
      if (has_memory) work(worker, task);
    }
  }
  return has_memory;
}

template <class Worker>
static bool by_head(const AttentionCall& call, int threads) {
  auto work = [&](Worker& worker, int64_t task) { worker.run(task / call.heads, task % call.heads); };
  return share_out<Worker>(call, call.rows * call.heads, 1, threads, work);
}

template <class Worker>
static bool by_row(const CrossEntropyCall& call, int threads) {
  return share_out<Worker>(call, call.rows, 32, threads, [](Worker& worker, int64_t row) { worker.run(row); });
}

// STORED is float or Bf16. A run needs only one, and building half takes half the time.
using Token = Row<STORED>;

extern "C" {
bool attention_forward(const AttentionCall* call, int threads) { return by_head<Forward<STORED>>(*call, threads); }
bool attention_backward(const AttentionCall* call, int threads) { return by_head<Backward<STORED>>(*call, threads); }
bool cross_entropy(const CrossEntropyCall* call, int threads) { return by_row<CrossEntropy<STORED>>(*call, threads); }

bool rms_norm(const PointwiseCall* call, int threads) { return by_token<STORED, &Token::normalize>(*call, threads); }
bool rotate(const PointwiseCall* call, int threads) { return by_token<STORED, &Token::rotate>(*call, threads); }
bool swiglu(const PointwiseCall* call, int threads) { return by_token<STORED, &Token::swiglu>(*call, threads); }

bool rms_norm_backward(const PointwiseCall* call, int threads) {
  return by_token<STORED, &Token::normalize_backward>(*call, threads);
}

bool swiglu_backward(const PointwiseCall* call, int threads) {
  return by_token<STORED, &Token::swiglu_backward>(*call, threads);
}
}
