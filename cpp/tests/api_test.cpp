// api-test MODEL NOISE_VECTORS: tests the C API on any uint8 model with at least three classes.
// Each line of NOISE_VECTORS is "SEED INDEX TRUNCATION Z...", where a TRUNCATION of 0 means none.
#include <dlfcn.h>
#include <onnxruntime_c_api.h>

#include <cgan.hpp>
#include <cmath>
#include <cstring>
#include <fstream>
#include <future>
#include <iostream>
#include <iterator>
#include <random>
#include <sstream>

extern char** environ;

namespace {

using Pixels = std::vector<std::uint8_t>;

int failure_count = 0;

void record_check(bool passed, const char* expression, int line) {
    if (!passed)
        ++failure_count, std::cerr << "line " << line << ": " << expression << " (" << cgan_last_error() << ")\n";
}

#define CHECK(condition) record_check(condition, #condition, __LINE__)
#define CHECK_ERROR(call, status, substring) CHECK((call) == (status) && std::strstr(cgan_last_error(), substring))

bool are_within_one_level(const Pixels& first, const Pixels& second) {
    return std::equal(first.begin(), first.end(), second.begin(), second.end(),
                      [](int a, int b) { return std::abs(a - b) <= 1; });
}

cgan::Labels make_mixed_labels(std::size_t count) {
    cgan::Labels labels(count);
    for (std::size_t i = 0; i < count; ++i) labels[i] = i % 3;
    return labels;
}

cgan::Options make_options(int threads) {
    cgan::Options options;
    options.threads = threads;
    return options;
}

void test_noise_matches_test_vectors(const char* path) {
    std::ifstream file(path);
    int vector_count = 0;
    for (std::string line; std::getline(file, line); ++vector_count) {
        std::istringstream fields(line);
        std::uint64_t seed = 0, index = 0;
        double truncation = 0;
        fields >> seed >> index >> truncation;
        const std::vector<double> expected{std::istream_iterator<double>(fields), {}};
        CHECK(fields.eof() && !expected.empty());
        std::vector<float> z(expected.size());
        CHECK(cgan_noise(seed, index, 1, z.size(), truncation, z.data(), z.size()) == CGAN_OK);
        for (std::size_t i = 0; i < z.size(); ++i) CHECK(std::abs(z[i] - expected[i]) < 1e-6);
    }
    CHECK(vector_count > 0);
}

void test_images_are_independent_of_batching_and_threads(const std::string& content) {
    const auto reference = cgan::Sampler::from_memory(content.data(), content.size(), make_options(1));
    const auto shared_sampler =
        cgan::Sampler::from_memory(std::string(content).data(), content.size(), make_options(3));
    const std::size_t image_count = 400, bytes = reference.info().image_bytes;
    const cgan::Labels labels = make_mixed_labels(image_count);
    const Pixels expected = reference.sample(labels, 7, 0, 1.5);
    CHECK(!are_within_one_level(expected, reference.sample(labels, 8, 0, 1.5)));

    std::vector<std::future<bool>> futures;
    for (unsigned seed = 0; seed < 4; ++seed) {
        futures.push_back(std::async(std::launch::async, [&, seed] {
            std::mt19937 random(seed);
            for (int iteration = 0; iteration < 20; ++iteration) {
                const std::size_t first = random() % 200, end = first + random() % (iteration % 2 ? 4 : 200);
                const Pixels actual =
                    shared_sampler.sample({labels.begin() + first, labels.begin() + end}, 7, first, 1.5);
                if (!are_within_one_level(actual, {expected.begin() + first * bytes, expected.begin() + end * bytes}))
                    return false;
            }
            return true;
        }));
    }
    for (auto& future : futures) CHECK(future.get());

    std::vector<float> z(image_count * shared_sampler.info().z_dim);
    CHECK(cgan_noise(7, 0, image_count, shared_sampler.info().z_dim, 1.5, z.data(), z.size()) == CGAN_OK);
    CHECK(are_within_one_level(shared_sampler.sample_noise(labels, z), expected));
}

void test_invalid_arguments_are_rejected(const char* path) {
    const cgan::Sampler sampler(path);
    cgan_sampler* const handle = sampler.get();
    const Pixels initial_images(2 * sampler.info().image_bytes, 77);
    Pixels images = initial_images;
    void* const output = images.data();
    const std::size_t bytes = images.size();
    const std::int64_t valid[] = {0, 1}, negative[] = {0, -1}, too_large[] = {0, sampler.info().classes};
    CHECK_ERROR(cgan_sample(nullptr, valid, 2, 0, 0, 0, output, bytes), CGAN_BAD_ARGUMENT, "sampler is NULL");
    CHECK_ERROR(cgan_sample(handle, nullptr, 2, 0, 0, 0, output, bytes), CGAN_BAD_ARGUMENT, "labels is NULL");
    CHECK_ERROR(cgan_sample(handle, valid, 2, 0, 0, 0, nullptr, bytes), CGAN_BAD_ARGUMENT, "images is NULL");
    CHECK_ERROR(cgan_sample(handle, valid, 2, 0, 0, 0, output, bytes - 1), CGAN_SHORT_BUFFER, "too few");
    CHECK_ERROR(cgan_sample(handle, valid, SIZE_MAX / 2 + 1, 0, 0, 0, output, bytes), CGAN_SHORT_BUFFER, "too few");
    CHECK_ERROR(cgan_sample(handle, negative, 2, 0, 0, 0, output, bytes), CGAN_BAD_ARGUMENT, "Label -1");
    CHECK_ERROR(cgan_sample(handle, too_large, 2, 0, 0, 0, output, bytes), CGAN_BAD_ARGUMENT, "out of range");
    CHECK_ERROR(cgan_sample(handle, valid, 2, 0, UINT64_MAX, 0, output, bytes), CGAN_BAD_ARGUMENT, "start");
    CHECK_ERROR(cgan_sample(handle, valid, 2, 0, 0, NAN, output, bytes), CGAN_BAD_ARGUMENT, "truncation");
    CHECK_ERROR(cgan_sample(handle, valid, 2, 0, 0, -1, output, bytes), CGAN_BAD_ARGUMENT, "truncation");
    std::vector<float> z(2 * sampler.info().z_dim);
    CHECK_ERROR(cgan_sample_noise(handle, valid, 2, nullptr, z.size(), output, bytes), CGAN_BAD_ARGUMENT, "z is NULL");
    CHECK_ERROR(cgan_sample_noise(handle, valid, 2, z.data(), z.size() - 1, output, bytes), CGAN_SHORT_BUFFER, "rows");
    CHECK_ERROR(cgan_sample_noise(handle, valid, 1, z.data(), z.size(), output, bytes), CGAN_BAD_ARGUMENT, "rows");
    z.back() = INFINITY;
    CHECK_ERROR(cgan_sample_noise(handle, valid, 2, z.data(), z.size(), output, bytes), CGAN_BAD_ARGUMENT, "infinity");
    CHECK_ERROR(cgan_noise(0, 0, 3, 2, 0, z.data(), 5), CGAN_SHORT_BUFFER, "too few");
    CHECK_ERROR(cgan_noise(0, 0, 1, 0, 0, z.data(), 5), CGAN_BAD_ARGUMENT, "z_dim");
    CHECK_ERROR(cgan_noise(0, 0, 1, 1, 0, nullptr, 1), CGAN_BAD_ARGUMENT, "z is NULL");
    CHECK(images == initial_images);
    CHECK(cgan_sample(handle, nullptr, 0, 0, 0, 0, nullptr, 0) == CGAN_OK);

    const char* name = nullptr;
    std::int64_t label = 0;
    CHECK(sampler.label(sampler.classes().at(2)) == 2);
    CHECK_ERROR(cgan_class_name(handle, -1, &name), CGAN_BAD_ARGUMENT, "out of range");
    CHECK_ERROR(cgan_class_name(handle, 0, nullptr), CGAN_BAD_ARGUMENT, "NULL");
    CHECK_ERROR(cgan_label(handle, "no such", &label), CGAN_BAD_ARGUMENT, "Unknown class");
    CHECK_ERROR(cgan_label(handle, nullptr, &label), CGAN_BAD_ARGUMENT, "NULL");
    CHECK_ERROR(cgan_label(nullptr, "", &label), CGAN_BAD_ARGUMENT, "NULL");
    CHECK_ERROR(cgan_get_info(handle, nullptr), CGAN_BAD_ARGUMENT, "NULL");
    cgan_info older_info = CGAN_INFO_INIT;
    older_info.size = offsetof(cgan_info, height);
    CHECK(cgan_get_info(handle, &older_info) == CGAN_OK && older_info.classes == sampler.info().classes &&
          older_info.height == 0);
    CHECK(!*std::async(std::launch::async, [] { return std::string(cgan_last_error()); }).get().c_str());
    cgan_close(nullptr);
    try {
        sampler.sample<float>({0}, 0);
        CHECK(!"floats were read from a uint8 model");
    } catch (const cgan::Error& error) {
        CHECK(error.status() == CGAN_BAD_ARGUMENT);
    }
}

template <class Modify>
cgan_status open_with_options(const char* path, Modify modify) {
    struct {
        cgan_options options = CGAN_OPTIONS_INIT;
        std::int64_t future_field = 0;
    } extended;
    modify(extended.options, extended.future_field);
    cgan_sampler* sampler = nullptr;
    const cgan_status status = cgan_open(path, &extended.options, &sampler);
    CHECK((status == CGAN_OK) == (sampler != nullptr));
    cgan_close(sampler);
    return status;
}

#define OPEN_WITH(modify) \
    open_with_options(path, [&](cgan_options& options, [[maybe_unused]] std::int64_t& future_field) { modify; })

const OrtApiBase* load_api_base() {
    return reinterpret_cast<const OrtApiBase* (*)()>(dlsym(dlopen(RUNTIME_PATH, RTLD_NOW), "OrtGetApiBase"))();
}

void test_options_are_validated(const char* path) {
    CHECK(OPEN_WITH((options.size = offsetof(cgan_options, runtime_path), options.runtime_path = "ignored")) ==
          CGAN_OK);
    CHECK(OPEN_WITH(options.size += sizeof future_field) == CGAN_OK);
    CHECK_ERROR(OPEN_WITH((options.size += sizeof future_field, future_field = 1)), CGAN_BAD_ARGUMENT, "Upgrade");
    CHECK_ERROR(OPEN_WITH(options.size = 0), CGAN_BAD_ARGUMENT, "CGAN_OPTIONS_INIT");
    CHECK_ERROR(OPEN_WITH(options.threads = -1), CGAN_BAD_ARGUMENT, "threads");
    CHECK_ERROR(OPEN_WITH(options.device = 9), CGAN_BAD_ARGUMENT, "device");
    CHECK_ERROR(OPEN_WITH(options.device = CGAN_DEVICE_CUDA), CGAN_NO_DEVICE, "CUDA");
    CHECK_ERROR(OPEN_WITH(options.runtime_path = "./missing.so"), CGAN_NO_RUNTIME, "missing.so");
    CHECK_ERROR(OPEN_WITH(options.runtime_path = path), CGAN_NO_RUNTIME, "Cannot load");
    CHECK_ERROR(OPEN_WITH(options.runtime_path = "libm.so.6"), CGAN_NO_RUNTIME, "is not ONNX Runtime");

    CHECK(OPEN_WITH(options.runtime_api = load_api_base()) == CGAN_OK);
    CHECK_ERROR(OPEN_WITH((options.runtime_api = load_api_base(), options.runtime_path = RUNTIME_PATH)),
                CGAN_BAD_ARGUMENT, "not both");
    const OrtApiBase old_api_base = {[](std::uint32_t) noexcept -> const OrtApi* { return nullptr; },
                                     []() noexcept { return "1.2.3"; }};
    CHECK_ERROR(OPEN_WITH(options.runtime_api = &old_api_base), CGAN_NO_RUNTIME, "1.2.3 is too old");
}

void test_invalid_files_are_rejected(const std::string& content) {
    cgan_sampler* sampler = nullptr;
    const auto open_bytes = [&](const std::string& bytes) {
        return cgan_open_memory(bytes.data(), bytes.size(), nullptr, &sampler);
    };
    CHECK_ERROR(cgan_open("missing.onnx", nullptr, &sampler), CGAN_BAD_MODEL, "No such file");
    CHECK_ERROR(cgan_open(".", nullptr, &sampler), CGAN_BAD_MODEL, "directory");
    CHECK_ERROR(cgan_open(nullptr, nullptr, &sampler), CGAN_BAD_ARGUMENT, "path is NULL");
    CHECK_ERROR(cgan_open("missing.onnx", nullptr, nullptr), CGAN_BAD_ARGUMENT, "sampler is NULL");
    CHECK_ERROR(cgan_open_memory(nullptr, 1, nullptr, &sampler), CGAN_BAD_ARGUMENT, "model is NULL");
    CHECK_ERROR(open_bytes(""), CGAN_BAD_MODEL, "not a cgan model");
    CHECK_ERROR(open_bytes("{\"format_version\":"), CGAN_BAD_MODEL, "truncated");
    CHECK_ERROR(open_bytes("PK\x03\x04"), CGAN_BAD_MODEL, "checkpoint");
    std::mt19937 random(0);
    for (int iteration = 0; iteration < 40; ++iteration) {
        const std::size_t offset = content.size() - 1 - random() % (iteration % 2 ? 700 : content.size());
        std::string corrupt = content;
        corrupt[offset] ^= 1;
        CHECK(open_bytes(corrupt) == CGAN_BAD_MODEL && open_bytes(content.substr(0, offset)) == CGAN_BAD_MODEL);
    }
}

// A simulated GPU: the real ONNX Runtime API, except that adding the CUDA provider is a no-op and that a batch of
// `stale_batch_size` images does not write its output buffer.
const OrtApi* real_api;
std::int64_t stale_batch_size;

const OrtApi* get_simulated_gpu_api(std::uint32_t) noexcept {
    static OrtApi api = *real_api;
    constexpr auto succeed = [](auto...) noexcept -> OrtStatus* { return nullptr; };
    api.CreateCUDAProviderOptions = succeed;
    api.UpdateCUDAProviderOptions = succeed;
    api.SessionOptionsAppendExecutionProvider_CUDA_V2 = succeed;
    api.Run = [](OrtSession* session, const OrtRunOptions* options, const char* const* names,
                 const OrtValue* const* inputs, std::size_t input_count, const char* const* output_names,
                 std::size_t output_count, OrtValue** outputs) noexcept -> OrtStatus* {
        OrtTensorTypeAndShapeInfo* info = nullptr;
        std::int64_t batch_size = 0;
        CHECK(!real_api->GetTensorTypeAndShape(inputs[0], &info) && !real_api->GetDimensions(info, &batch_size, 1));
        real_api->ReleaseTensorTypeAndShapeInfo(info);
        if (batch_size == stale_batch_size) return nullptr;
        return real_api->Run(session, options, names, inputs, input_count, output_names, output_count, outputs);
    };
    return &api;
}

void test_stale_gpu_buffer_fails_at_open(const char* path) {
    real_api = load_api_base()->GetApi(ORT_API_VERSION);
    const OrtApiBase simulated = {get_simulated_gpu_api, load_api_base()->GetVersionString};
    cgan_options options = CGAN_OPTIONS_INIT;
    options.runtime_api = &simulated;
    options.device = CGAN_DEVICE_CUDA;
    cgan_sampler* sampler = nullptr;
    CHECK(cgan_open(path, &options, &sampler) == CGAN_OK);
    cgan_close(sampler);
    stale_batch_size = 8;
    CHECK_ERROR(cgan_open(path, &options, &sampler), CGAN_FAILED, "in a batch of 8, an image differs");
}

std::vector<std::string> get_environment() {
    std::vector<std::string> entries;
    for (char** entry = environ; *entry; ++entry) entries.emplace_back(*entry);
    return entries;
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 3) return 2;
    const auto initial_environment = get_environment();
    const std::string content{std::istreambuf_iterator<char>(std::ifstream(argv[1], std::ios::binary).rdbuf()), {}};
    test_noise_matches_test_vectors(argv[2]);
    test_images_are_independent_of_batching_and_threads(content);
    test_invalid_arguments_are_rejected(argv[1]);
    test_options_are_validated(argv[1]);
    test_invalid_files_are_rejected(content);
    test_stale_gpu_buffer_fails_at_open(argv[1]);
    CHECK(get_environment() == initial_environment);
    return failure_count != 0;
}
