// ONNX Runtime, loaded with dlopen: linking to it would tie libcgan to one release through its versioned symbols.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>
#include <string>

#include "cgan.h"
#include "model_file.hpp"

namespace cgan::detail {

template <class Object>
using OrtPointer = std::unique_ptr<Object, void (*)(Object*)>;

class Runtime {
  public:
    explicit Runtime(const cgan_options& options);
    // If `status` is not null, releases it and throws its error message.
    void throw_on_error(OrtStatus* status) const;
    void add_cuda_provider(OrtSessionOptions* session, bool is_fp16) const;

    const OrtApi* api;
    std::string version;
    OrtPointer<OrtEnv> environment{nullptr, nullptr};
};

// An ONNX Runtime session. `run` is thread-safe.
class Session {
  public:
    // `threads` is the intra-op thread count. `runtime` and `model` must outlive the session.
    Session(const Runtime& runtime, const ModelFile& model, int threads, bool use_cuda = false);
    void run(const float* z, const void* conditions, std::size_t count, void* images) const;

  private:
    OrtPointer<OrtValue> wrap_tensor(const void* data, std::size_t bytes, const std::vector<std::int64_t>& shape,
                                     ONNXTensorElementDataType type) const;

    const Runtime& runtime_;
    const ModelFile& model_;
    OrtPointer<OrtMemoryInfo> memory_info_{nullptr, nullptr};
    OrtPointer<OrtSession> session_{nullptr, nullptr};
};

}  // namespace cgan::detail
