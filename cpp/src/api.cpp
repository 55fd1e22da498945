// The C API. Each function validates its arguments and converts exceptions to a cgan_status.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>
#include <unordered_map>

#include "executor.hpp"
#include "noise.hpp"
#include "reference_pixels.hpp"
#include "status_error.hpp"

using namespace cgan::detail;

struct cgan_sampler {
    cgan_sampler(ModelFile file, const cgan_options& options) : model(std::move(file)), runtime(options) {
        for (const std::string& name : model.classes) label_by_name.emplace(name, label_by_name.size());
        if (label_by_name.size() != model.classes.size())
            throw_error(CGAN_BAD_MODEL, model.name, " has two classes with the same name.");
        const bool is_auto_device = options.device == CGAN_DEVICE_AUTO;
        use_cuda = options.device == CGAN_DEVICE_CUDA ||
                   (is_auto_device && (model.target == "cuda" || model.precision == "fp16"));
        const int threads = options.threads ? options.threads : get_cpu_count();
        try {
            create_executor(threads);
        } catch (const StatusError& error) {
            if (error.status != CGAN_NO_DEVICE || !is_auto_device) throw;
            use_cuda = false;
            create_executor(threads);
        }
    }

    void create_executor(int threads) {
        const char* device = use_cuda ? "cuda" : "cpu";
        if (model.precision == (use_cuda ? "int8" : "fp16"))
            throw_error(CGAN_BAD_MODEL, model.name, " is ", model.precision, ", which does not run on the ", device,
                        " device. Run: cgan export CKPT --target ", device);
        try {
            executor.emplace(runtime, model, threads, use_cuda);
        } catch (const StatusError& error) {
            if (error.status == CGAN_NO_DEVICE) throw;
            throw_error(CGAN_BAD_MODEL, model.name, " failed to run. ", error.what());
        }
        if (use_cuda) verify_gpu(runtime, model, *executor);
    }

    bool use_cuda = false;
    const ModelFile model;
    const Runtime runtime;
    std::unordered_map<std::string_view, std::int64_t> label_by_name;
    std::optional<Executor> executor;
};

namespace {

constexpr int kMaxThreads = 1024;
constexpr std::size_t kMaxStructBytes = 4096;
constexpr std::uint64_t kMaxIndex = std::numeric_limits<std::int64_t>::max();
constexpr double kNoTruncation = std::numeric_limits<double>::infinity();

thread_local char last_error[1024];

cgan_status set_last_error(cgan_status status, const char* message) {
    std::snprintf(last_error, sizeof last_error, "%s", message);
    return status;
}

template <class Function>
cgan_status catch_exceptions(Function function) noexcept {
    try {
        function();
        return CGAN_OK;
    } catch (const StatusError& error) {
        return set_last_error(error.status, error.what());
    } catch (const std::bad_alloc&) {
        return set_last_error(CGAN_OUT_OF_MEMORY, "Out of memory.");
    } catch (const std::exception& error) {
        return set_last_error(CGAN_FAILED, error.what());
    } catch (...) {
        return set_last_error(CGAN_FAILED, "An unknown exception was thrown.");
    }
}

template <class Target>
Target* require_non_null(Target* pointer, const char* name) {
    if (!pointer) throw_error(CGAN_BAD_ARGUMENT, name, " is NULL.");
    return pointer;
}

// Returns the size of the prefix of a size-versioned struct that both the caller and this library define.
template <class Struct>
std::size_t get_common_struct_size(const Struct* caller_struct, const char* initializer) {
    std::size_t size;
    std::memcpy(&size, caller_struct, sizeof size);
    if (size < sizeof size || size > kMaxStructBytes || size % alignof(Struct))
        throw_error(CGAN_BAD_ARGUMENT, "The struct's size field is ", size, ". Initialize it with ", initializer, ".");
    return std::min(size, sizeof(Struct));
}

cgan_options validate_options(const cgan_options* caller_options) {
    cgan_options options = CGAN_OPTIONS_INIT;
    if (!caller_options) return options;
    const std::size_t common_size = get_common_struct_size(caller_options, "CGAN_OPTIONS_INIT");
    std::memcpy(&options, caller_options, common_size);
    const auto* bytes = reinterpret_cast<const char*>(caller_options);
    if (std::any_of(bytes + common_size, bytes + options.size, [](char byte) { return byte != 0; }))
        throw_error(CGAN_BAD_ARGUMENT, "options sets a field that this version does not support. Upgrade libcgan.");
    if (options.threads < 0 || options.threads > kMaxThreads)
        throw_error(CGAN_BAD_ARGUMENT, "threads must be from 0 to ", kMaxThreads, ", not ", options.threads, ".");
    if (options.runtime_path && options.runtime_api)
        throw_error(CGAN_BAD_ARGUMENT, "Set either runtime_path or runtime_api, not both.");
    if (options.device < CGAN_DEVICE_AUTO || options.device > CGAN_DEVICE_CUDA)
        throw_error(CGAN_BAD_ARGUMENT, "device must be a CGAN_DEVICE_* constant, not ", options.device, ".");
    return options;
}

template <class ReadModel>
cgan_status open_sampler(const cgan_options* caller_options, cgan_sampler** sampler, ReadModel read_model) {
    return catch_exceptions([&] {
        *require_non_null(sampler, "sampler") = nullptr;
        const cgan_options options = validate_options(caller_options);
        *sampler = new cgan_sampler(read_model(), options);
    });
}

// The conditions and the output buffer of one sampling call.
struct SampleRequest {
    std::int32_t type;
    const void* conditions;
    std::size_t conditions_bytes, count;
    void* images;
    std::size_t images_bytes;
};

void validate_request(const ModelFile& model, const SampleRequest& request) {
    if (request.count) {
        if (reinterpret_cast<std::uintptr_t>(require_non_null(request.images, "images")) %
            (model.has_float_output ? alignof(float) : 1))
            throw_error(CGAN_BAD_ARGUMENT, "images is not aligned for floats.");
        if (request.count > request.images_bytes / model.image_bytes)
            throw_error(CGAN_SHORT_BUFFER, "images has ", request.images_bytes, " bytes, too few for ", request.count,
                        " images of ", model.image_bytes, " bytes.");
    }
    model.condition.validate(request.type, request.conditions, request.conditions_bytes, request.count);
}

void validate_index_range(std::uint64_t start, std::size_t count) {
    if (start > kMaxIndex || count > kMaxIndex - start + 1)
        throw_error(CGAN_BAD_ARGUMENT, "start + count - 1 must not exceed ", kMaxIndex, ".");
}

double resolve_truncation(double truncation, double default_truncation) {
    if (!(truncation >= 0))
        throw_error(CGAN_BAD_ARGUMENT, "truncation must be a number above 0, not ", truncation, ".");
    return truncation == CGAN_MODEL_TRUNCATION ? default_truncation : truncation;
}

}  // namespace

const char* cgan_last_error(void) { return last_error; }

cgan_status cgan_open(const char* path, const cgan_options* options, cgan_sampler** sampler) {
    return open_sampler(options, sampler, [&] { return ModelFile::from_path(require_non_null(path, "path")); });
}

cgan_status cgan_open_memory(const void* model, size_t model_bytes, const cgan_options* options,
                             cgan_sampler** sampler) {
    return open_sampler(options, sampler, [&] {
        return ModelFile::from_memory({static_cast<const char*>(require_non_null(model, "model")), model_bytes});
    });
}

void cgan_close(cgan_sampler* sampler) { delete sampler; }

cgan_status cgan_get_info(const cgan_sampler* sampler, cgan_info* info) {
    return catch_exceptions([&] {
        const ModelFile& model = require_non_null(sampler, "sampler")->model;
        cgan_info result = CGAN_INFO_INIT;
        result.size = get_common_struct_size(require_non_null(info, "info"), "CGAN_INFO_INIT");
        result.classes = std::int64_t(model.classes.size());
        result.height = std::int32_t(model.shape[model.has_float_output ? 1 : 0]);
        result.width = std::int32_t(model.shape[model.has_float_output ? 2 : 1]);
        result.channels = std::int32_t(model.shape[model.has_float_output ? 0 : 2]);
        result.format = model.has_float_output ? CGAN_FLOAT32_CHW : CGAN_UINT8_HWC;
        result.image_bytes = model.image_bytes;
        result.z_dim = model.z_dim;
        result.sha256 = model.sha256.c_str();
        result.runtime_version = sampler->runtime.version.c_str();
        const Condition& condition = model.condition;
        result.condition = condition.type;
        result.input_channels = condition.shape.size() % 2 ? std::int32_t(condition.shape.back()) : 1;
        result.input_bytes = condition.bytes;
        result.device = sampler->use_cuda ? CGAN_DEVICE_CUDA : CGAN_DEVICE_CPU;
        result.target = model.target.c_str();
        std::memcpy(info, &result, result.size);
    });
}

cgan_status cgan_class_name(const cgan_sampler* sampler, int64_t label, const char** name) {
    return catch_exceptions([&] {
        require_non_null(sampler, "sampler")->model.condition.validate(CGAN_LABEL, &label, sizeof label, 1);
        *require_non_null(name, "name") = sampler->model.classes[label].c_str();
    });
}

cgan_status cgan_label(const cgan_sampler* sampler, const char* name, int64_t* label) {
    return catch_exceptions([&] {
        const auto& classes = require_non_null(sampler, "sampler")->model.classes;
        sampler->model.condition.validate(CGAN_LABEL, nullptr, 0, 0);
        const auto entry = sampler->label_by_name.find(require_non_null(name, "name"));
        if (entry == sampler->label_by_name.end()) {
            constexpr std::size_t kMaxListedClasses = 12;
            std::string choices;
            for (std::size_t i = 0; i < std::min(classes.size(), kMaxListedClasses); ++i)
                choices += (i ? ", '" : "'") + classes[i] + "'";
            throw_error(CGAN_BAD_ARGUMENT, "Unknown class '", name, "'. Choose from ", choices,
                        classes.size() > kMaxListedClasses ? " and more." : ".");
        }
        *require_non_null(label, "label") = entry->second;
    });
}

cgan_status cgan_sample(cgan_sampler* sampler, const int64_t* labels, size_t count, uint64_t seed, uint64_t start,
                        double truncation, void* images, size_t images_bytes) {
    return cgan_sample_inputs(sampler, CGAN_LABEL, labels, count * sizeof *labels, count, seed, start, truncation,
                              images, images_bytes);
}

cgan_status cgan_sample_noise(cgan_sampler* sampler, const int64_t* labels, size_t count, const float* z,
                              size_t z_count, void* images, size_t images_bytes) {
    return cgan_sample_inputs_noise(sampler, CGAN_LABEL, labels, count * sizeof *labels, count, z, z_count, images,
                                    images_bytes);
}

cgan_status cgan_sample_inputs(cgan_sampler* sampler, int32_t condition, const void* inputs, size_t inputs_bytes,
                               size_t count, uint64_t seed, uint64_t start, double truncation, void* images,
                               size_t images_bytes) {
    return catch_exceptions([&] {
        const ModelFile& model = require_non_null(sampler, "sampler")->model;
        validate_request(model, {condition, inputs, inputs_bytes, count, images, images_bytes});
        validate_index_range(start, count);
        const double effective_truncation = resolve_truncation(truncation, model.truncation);
        if (model.distribution == Distribution::scaled && effective_truncation != model.truncation)
            throw_error(CGAN_BAD_ARGUMENT, "This model's batch-norm statistics were computed for truncation ",
                        model.truncation, ". To use ", effective_truncation, ", export it again with --truncation ",
                        effective_truncation, ".");
        const auto fill_noise = [&](std::size_t first, std::size_t row_count, float* z) {
            generate_noise(model.distribution, seed, start + first, row_count, model.z_dim, effective_truncation, z);
        };
        sampler->executor->run(fill_noise, inputs, count, images);
    });
}

cgan_status cgan_sample_inputs_noise(cgan_sampler* sampler, int32_t condition, const void* inputs, size_t inputs_bytes,
                                     size_t count, const float* z, size_t z_count, void* images, size_t images_bytes) {
    return catch_exceptions([&] {
        const ModelFile& model = require_non_null(sampler, "sampler")->model;
        validate_request(model, {condition, inputs, inputs_bytes, count, images, images_bytes});
        if (z_count % model.z_dim || z_count / model.z_dim != count)
            throw_error(z_count / model.z_dim < count ? CGAN_SHORT_BUFFER : CGAN_BAD_ARGUMENT, "z has ", z_count,
                        " values, not ", count, " rows of ", model.z_dim, ".");
        if (count) require_non_null(z, "z");
        if (!std::all_of(z, z + z_count, [](float value) { return std::isfinite(value); }))
            throw_error(CGAN_BAD_ARGUMENT, "z contains NaN or infinity.");
        const auto fill_noise = [&](std::size_t first, std::size_t row_count, float* batch) {
            std::copy_n(z + first * model.z_dim, row_count * model.z_dim, batch);
        };
        sampler->executor->run(fill_noise, inputs, count, images);
    });
}

cgan_status cgan_noise(uint64_t seed, uint64_t start, size_t count, size_t z_dim, double truncation, float* z,
                       size_t z_count) {
    return catch_exceptions([&] {
        if (z_dim == 0) throw_error(CGAN_BAD_ARGUMENT, "z_dim must be at least 1, not 0.");
        if (count > z_count / z_dim)
            throw_error(CGAN_SHORT_BUFFER, "z has ", z_count, " values, too few for ", count, " rows of ", z_dim, ".");
        validate_index_range(start, count);
        generate_normal_noise(seed, start, count, z_dim, resolve_truncation(truncation, kNoTruncation),
                              count ? require_non_null(z, "z") : z);
    });
}
