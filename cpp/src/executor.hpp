// Splits a request into batches that fit the CPU cache and runs them in parallel, with one worker thread per core.
#pragma once

#include <optional>

#include "runtime.hpp"
#include "thread_pool.hpp"

namespace cgan::detail {

class Executor {
  public:
    // Fills `z` for the images `first` to `first + row_count - 1` of a request.
    using NoiseFunction = std::function<void(std::size_t first, std::size_t row_count, float* z)>;

    // `runtime` and `model` must outlive the executor.
    Executor(const Runtime& runtime, const ModelFile& model, int threads, bool use_cuda);
    void run(const NoiseFunction& fill_noise, const void* conditions, std::size_t count, void* images);
    // A GPU batch is padded to the smallest of these ascending sizes that fits it.
    std::vector<std::size_t> get_gpu_batch_sizes() const;

  private:
    void run_padded_batch(const NoiseFunction& fill_noise, const char* conditions, std::size_t first,
                          std::size_t row_count, char* images) const;

    const Runtime& runtime_;
    const ModelFile& model_;
    const bool use_cuda_;
    const std::size_t thread_count_, batch_size_;
    Session session_;  // Single-threaded. All workers run it, so they share one copy of the weights.
    std::mutex intra_op_mutex_;
    std::optional<Session> intra_op_session_;  // Multi-threaded, for small requests. Created on first use.
    ThreadPool thread_pool_;
};

}  // namespace cgan::detail
