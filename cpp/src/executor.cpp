#include "executor.hpp"

#include <algorithm>

namespace cgan::detail {
namespace {

// docs/model-file.md defines the CPU batch size. Python's Sampler uses the same formula.
constexpr std::size_t kMinBatchSize = 6, kMaxBatchSize = 48, kCacheBytes = 6 << 20;
// The operators of a smaller model are too short to gain from intra-op parallelism.
constexpr std::size_t kMinIntraOpWeightBytes = 1 << 20;

std::size_t compute_cpu_batch_size(const ModelFile& model) {
    const std::size_t capacity_bytes = std::max(kCacheBytes, model.weight_bytes / 4);
    return std::clamp(capacity_bytes / model.working_bytes / kMinBatchSize * kMinBatchSize, kMinBatchSize,
                      kMaxBatchSize);
}

// With several workers, noise generation and copies overlap with kernels. Batches are padded to a few fixed sizes,
// because each new size repeats the convolution algorithm search.
constexpr std::size_t kGpuWorkerCount = 4, kMaxGpuBatchSize = 1024, kGpuWorkingBytes = 512 << 20, kBatchSizeFactor = 8;

std::size_t compute_gpu_batch_size(const ModelFile& model) {
    std::size_t size = 1;
    while (size < kMaxGpuBatchSize && 2 * size <= kGpuWorkingBytes / model.working_bytes) size *= 2;
    return size;
}

}  // namespace

Executor::Executor(const Runtime& runtime, const ModelFile& model, int threads, bool use_cuda)
    : runtime_(runtime),
      model_(model),
      use_cuda_(use_cuda),
      thread_count_(use_cuda ? kGpuWorkerCount : threads),
      batch_size_(use_cuda ? compute_gpu_batch_size(model) : compute_cpu_batch_size(model)),
      session_(runtime, model, 1, use_cuda),
      thread_pool_(int(thread_count_) - 1) {
    // Warm up with a full batch, because ONNX Runtime sizes its memory for the first batch that it runs.
    const std::vector<float> z(batch_size_ * model.z_dim);
    const std::vector<char> conditions(batch_size_ * model.condition.bytes);
    std::vector<char> images(batch_size_ * model.image_bytes);
    session_.run(z.data(), conditions.data(), batch_size_, images.data());
}

std::vector<std::size_t> Executor::get_gpu_batch_sizes() const {
    std::vector<std::size_t> sizes{1};
    while (sizes.back() < batch_size_) sizes.push_back(std::min(sizes.back() * kBatchSizeFactor, batch_size_));
    return sizes;
}

void Executor::run_padded_batch(const NoiseFunction& fill_noise, const char* conditions, std::size_t first,
                                std::size_t row_count, char* images) const {
    const auto sizes = get_gpu_batch_sizes();
    const std::size_t size = *std::lower_bound(sizes.begin(), sizes.end(), row_count);
    const std::size_t condition_bytes = model_.condition.bytes;
    std::vector<float> z(size * model_.z_dim);
    std::vector<char> padded_conditions(size * condition_bytes),
        padded_images(size > row_count ? size * model_.image_bytes : 0);
    fill_noise(first, row_count, z.data());
    std::copy_n(conditions + first * condition_bytes, row_count * condition_bytes, padded_conditions.data());
    char* const destination = images + first * model_.image_bytes;
    session_.run(z.data(), padded_conditions.data(), size, padded_images.empty() ? destination : padded_images.data());
    if (!padded_images.empty()) std::copy_n(padded_images.data(), row_count * model_.image_bytes, destination);
}

void Executor::run(const NoiseFunction& fill_noise, const void* conditions, std::size_t count, void* images) {
    if (use_cuda_)
        return thread_pool_.parallel_for((count + batch_size_ - 1) / batch_size_, [&](std::size_t i) {
            run_padded_batch(fill_noise, static_cast<const char*>(conditions), i * batch_size_,
                             std::min(batch_size_, count - i * batch_size_), static_cast<char*>(images));
        });
    const auto run_batch = [&](const Session& session, std::size_t first, std::size_t row_count) {
        std::vector<float> z(row_count * model_.z_dim);
        fill_noise(first, row_count, z.data());
        session.run(z.data(), static_cast<const char*>(conditions) + first * model_.condition.bytes, row_count,
                    static_cast<char*>(images) + first * model_.image_bytes);
    };
    if (count && count < thread_count_ && model_.weight_bytes >= kMinIntraOpWeightBytes) {
        // Fewer images than threads: use intra-op parallelism, unless another call is using that session.
        if (const std::unique_lock lock{intra_op_mutex_, std::try_to_lock}) {
            if (!intra_op_session_) intra_op_session_.emplace(runtime_, model_, int(thread_count_));
            return run_batch(*intra_op_session_, 0, count);
        }
    }
    // Run full batches, then split the remainder evenly, so that the workers finish at the same time.
    const std::size_t remainder = count % (thread_count_ * batch_size_),
                      full_batch_count = (count - remainder) / batch_size_;
    const std::size_t partial_batch_count = std::min(remainder, thread_count_);
    const auto get_batch_start = [&](std::size_t i) {
        return i <= full_batch_count ? i * batch_size_
                                     : count - remainder + remainder * (i - full_batch_count) / partial_batch_count;
    };
    thread_pool_.parallel_for(full_batch_count + partial_batch_count, [&](std::size_t i) {
        run_batch(session_, get_batch_start(i), get_batch_start(i + 1) - get_batch_start(i));
    });
}

}  // namespace cgan::detail
