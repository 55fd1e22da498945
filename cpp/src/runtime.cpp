#include "runtime.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "status_error.hpp"

namespace cgan::detail {
namespace {

// Requires ONNX Runtime 1.24 or later, regardless of the headers' version: releases only append to the OrtApi table.
constexpr std::uint32_t kApiVersion = 24;

// Resolved when libcgan is loaded, because its path may be relative to a working directory that changes later.
const std::filesystem::path kLibraryDirectory = [] {
    Dl_info info{};
    std::error_code ignored_error;
    if (!dladdr(&kApiVersion, &info)) return std::filesystem::path();
    return std::filesystem::canonical(info.dli_fname, ignored_error).parent_path();
}();

std::string get_default_runtime_path() {
    const auto bundled_path = kLibraryDirectory / "cgan-runtime" / CGAN_RUNTIME_FILE;
    std::error_code ignored_error;
    return !kLibraryDirectory.empty() && std::filesystem::exists(bundled_path, ignored_error) ? bundled_path.string()
                                                                                              : CGAN_RUNTIME_FILE;
}

const OrtApiBase* load_runtime(const std::string& path) {
    // The library is never unloaded: its threads and exit handlers may outlive any sampler.
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library)
        throw_error(CGAN_NO_RUNTIME, "Cannot load ONNX Runtime: ", dlerror(),
                    ". Set runtime_path to its shared library.");
    const auto get_api_base = reinterpret_cast<const OrtApiBase* (*)()>(dlsym(library, "OrtGetApiBase"));
    if (!get_api_base) throw_error(CGAN_NO_RUNTIME, "'", path, "' is not ONNX Runtime: it has no OrtGetApiBase.");
    return get_api_base();
}

}  // namespace

Runtime::Runtime(const cgan_options& options) {
    const OrtApiBase* base = options.runtime_api;
    if (!base) base = load_runtime(options.runtime_path ? options.runtime_path : get_default_runtime_path());
    version = base->GetVersionString();
    api = base->GetApi(kApiVersion);
    if (!api)
        throw_error(CGAN_NO_RUNTIME, "ONNX Runtime ", version, " is too old: 1.", kApiVersion, " or later is needed.");
    OrtEnv* created_environment = nullptr;
    throw_on_error(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "cgan", &created_environment));
    environment = {created_environment, api->ReleaseEnv};
    // An application that passes runtime_api controls the telemetry setting itself.
    if (!options.runtime_api) throw_on_error(api->DisableTelemetryEvents(created_environment));
}

void Runtime::throw_on_error(OrtStatus* status) const {
    if (const OrtPointer<OrtStatus> owner{status, api->ReleaseStatus})
        throw_error(CGAN_FAILED, "ONNX Runtime ", version, ": ", api->GetErrorMessage(status));
}

// TF32 would reduce an fp32 model's precision. It stays on for fp16, because use_tf32=0 disables the tensor cores.
void Runtime::add_cuda_provider(OrtSessionOptions* session, bool is_fp16) const {
    try {
        OrtCUDAProviderOptionsV2* options = nullptr;
        throw_on_error(api->CreateCUDAProviderOptions(&options));
        const OrtPointer<OrtCUDAProviderOptionsV2> owner{options, api->ReleaseCUDAProviderOptions};
        const char *keys[] = {"use_tf32", "prefer_nhwc"}, *values[] = {is_fp16 ? "1" : "0", "1"};
        throw_on_error(api->UpdateCUDAProviderOptions(options, keys, values, std::size(keys)));
        throw_on_error(api->SessionOptionsAppendExecutionProvider_CUDA_V2(session, options));
    } catch (const StatusError& error) {
        throw_error(CGAN_NO_DEVICE, "CUDA cannot be used. ", error.what());
    }
}

Session::Session(const Runtime& runtime, const ModelFile& model, int threads, bool use_cuda)
    : runtime_(runtime), model_(model) {
    const OrtApi& api = *runtime.api;
    OrtMemoryInfo* memory_info = nullptr;
    runtime.throw_on_error(api.CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory_info));
    memory_info_ = {memory_info, api.ReleaseMemoryInfo};

    OrtSessionOptions* options = nullptr;
    runtime.throw_on_error(api.CreateSessionOptions(&options));
    const OrtPointer<OrtSessionOptions> owner{options, api.ReleaseSessionOptions};
    runtime.throw_on_error(api.SetIntraOpNumThreads(options, threads));
    runtime.throw_on_error(api.SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL));
    // Otherwise idle intra-op threads keep spinning after a run, on cores that the executor's workers need.
    runtime.throw_on_error(api.AddSessionConfigEntry(options, "session.force_spinning_stop", "1"));

    if (use_cuda) runtime.add_cuda_provider(options, model.precision == "fp16");

    OrtSession* session = nullptr;
    const std::string& content = model.content;
    runtime.throw_on_error(
        api.CreateSessionFromArray(runtime.environment.get(), content.data(), content.size(), options, &session));
    session_ = {session, api.ReleaseSession};
}

void Session::run(const float* z, const void* conditions, std::size_t count, void* images) const {
    const auto batch_size = std::int64_t(count);
    const auto& shape = model_.shape;
    const auto z_tensor = wrap_tensor(z, count * model_.z_dim * sizeof *z, {batch_size, std::int64_t(model_.z_dim)},
                                      ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
    const Condition& condition = model_.condition;
    std::vector<std::int64_t> condition_shape{batch_size};
    for (const std::int64_t axis : condition.shape) condition_shape.push_back(axis);
    const auto condition_tensor = wrap_tensor(conditions, count * condition.bytes, condition_shape,
                                              condition.type == CGAN_LABEL    ? ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64
                                              : condition.type == CGAN_VECTOR ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT
                                                                              : ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
    const auto image_tensor = wrap_tensor(
        images, count * model_.image_bytes, {batch_size, shape[0], shape[1], shape[2]},
        model_.has_float_output ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT : ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
    const char *input_names[] = {"z", condition.name.c_str()}, *output_name = "image";
    const OrtValue* inputs[] = {z_tensor.get(), condition_tensor.get()};
    OrtValue* output = image_tensor.get();
    runtime_.throw_on_error(
        runtime_.api->Run(session_.get(), nullptr, input_names, inputs, 2, &output_name, 1, &output));
}

OrtPointer<OrtValue> Session::wrap_tensor(const void* data, std::size_t bytes, const std::vector<std::int64_t>& shape,
                                          ONNXTensorElementDataType type) const {
    OrtValue* value = nullptr;
    runtime_.throw_on_error(runtime_.api->CreateTensorWithDataAsOrtValue(
        memory_info_.get(), const_cast<void*>(data), bytes, shape.data(), shape.size(), type, &value));
    return {value, runtime_.api->ReleaseValue};
}

}  // namespace cgan::detail
