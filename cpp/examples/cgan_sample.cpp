// cgan-sample: writes images to a .npy file, or benchmarks the library.
#include <unistd.h>

#include <algorithm>
#include <cgan.hpp>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <optional>
#include <random>

#include "npy.hpp"

namespace {

constexpr const char* kUsage = R"(Usage: cgan-sample MODEL [OPTION]... (-o OUT.npy | --bench SECONDS)

  --class NAME, --label INDEX  A class to sample. If repeated, the images cycle through the classes. Default: all.
  --input FILE.npy             The inputs of a model that takes images, masks or vectors instead of classes.
  -n N                         The total number of images. Default: one per class or input.
  --seed S                     The seed of the noise. Default: a random seed, which is printed.
  --start I                    The index of the first image. Default: 0.
  --truncation T               Restrict the noise to [-T, T]. Default: the model's truncation.
  --threads N                  The number of threads. Default: one per available CPU.
  --device auto|cpu|cuda       auto selects the GPU for a model exported for CUDA, and otherwise the CPU.
  --runtime PATH               The path of ONNX Runtime's shared library.
  --force                      Overwrite OUT.npy if it exists.
  --bench SECONDS              Time calls of N images for SECONDS, and print throughput and latency as JSON.
)";
constexpr std::size_t kMaxImages = 1'000'000'000, kMaxTimedImages = 65'536, kChunkBytes = 16 << 20;

struct Arguments {
    std::string model, output_path, runtime, input;
    std::vector<std::pair<bool, std::string>> requested_classes;  // Each is (is_class_name, option value).
    std::optional<std::size_t> count;
    std::optional<std::uint64_t> seed;
    std::optional<double> truncation, bench;
    std::uint64_t start = 0;
    int threads = 0, device = CGAN_DEVICE_AUTO;
    bool force = false;
};

[[noreturn]] void throw_usage_error(const std::string& message) { throw cgan::Error(CGAN_BAD_ARGUMENT, message); }

template <class Number>
Number parse_number(const std::string& option, const std::string& text) {
    Number value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size())
        throw_usage_error("Invalid value for " + option + ": '" + text + "'.");
    return value;
}

int parse_device(const std::string& name) {
    if (name != "auto" && name != "cpu" && name != "cuda")
        throw_usage_error("--device must be auto, cpu or cuda, not '" + name + "'.");
    return name == "cuda" ? CGAN_DEVICE_CUDA : name == "cpu" ? CGAN_DEVICE_CPU : CGAN_DEVICE_AUTO;
}

Arguments parse_arguments(const std::vector<std::string>& tokens) {
    Arguments arguments;
    for (auto token = tokens.begin(); token != tokens.end(); ++token) {
        const std::string& option = *token;
        const auto next_value = [&]() -> const std::string& {
            if (++token == tokens.end()) throw_usage_error(option + " needs a value.");
            return *token;
        };
        if (option == "--class" || option == "--label")
            arguments.requested_classes.emplace_back(option == "--class", next_value());
        else if (option == "-n")
            arguments.count = parse_number<std::size_t>(option, next_value());
        else if (option == "--seed")
            arguments.seed = parse_number<std::uint64_t>(option, next_value());
        else if (option == "--start")
            arguments.start = parse_number<std::uint64_t>(option, next_value());
        else if (option == "--truncation")
            arguments.truncation = parse_number<double>(option, next_value());
        else if (option == "--threads")
            arguments.threads = parse_number<int>(option, next_value());
        else if (option == "--device")
            arguments.device = parse_device(next_value());
        else if (option == "--bench")
            arguments.bench = parse_number<double>(option, next_value());
        else if (option == "--runtime")
            arguments.runtime = next_value();
        else if (option == "--input")
            arguments.input = next_value();
        else if (option == "-o")
            arguments.output_path = next_value();
        else if (option == "--force")
            arguments.force = true;
        else if (arguments.model.empty() && option[0] != '-')
            arguments.model = option;
        else
            throw_usage_error("Unexpected argument '" + option + "'. See --help.");
    }
    if (arguments.model.empty() || arguments.output_path.empty() == !arguments.bench)
        throw_usage_error("Specify MODEL and either -o or --bench. See --help.");
    if (arguments.truncation == 0.0) throw_usage_error("--truncation must be above 0.");
    if (!arguments.force && std::filesystem::exists(arguments.output_path))
        throw_usage_error(arguments.output_path + " exists. --force replaces it.");
    return arguments;
}

std::string format_height_and_width(const cgan_info& info) {
    return ", " + std::to_string(info.height) + ", " + std::to_string(info.width);
}

// Returns the labels that the images cycle through.
cgan::Labels resolve_labels(const cgan::Sampler& sampler, const Arguments& arguments) {
    cgan::Labels labels;
    for (const auto& [is_name, text] : arguments.requested_classes)
        labels.push_back(is_name ? sampler.label(text) : parse_number<std::int64_t>("--label", text));
    const std::uint64_t classes = sampler.info().classes;
    for (std::uint64_t i = 0; arguments.requested_classes.empty() && i < classes; ++i)
        labels.push_back((arguments.start + i) % classes);
    return labels;
}

// Samples ranges of images, cycling through the requested labels or the rows of --input.
class BatchSampler {
  public:
    BatchSampler(const cgan::Sampler& sampler, const Arguments& arguments) : sampler_(sampler), arguments_(arguments) {
        const cgan_info& info = sampler.info();
        if (info.condition == CGAN_LABEL ? !arguments.input.empty()
                                         : arguments.input.empty() || !arguments.requested_classes.empty())
            throw_usage_error(info.classes ? "This model takes classes, not --input."
                                           : "This model has no classes. Specify --input.");
        const std::string channels = ", " + std::to_string(info.input_channels);
        if (info.condition == CGAN_LABEL)
            labels_ = resolve_labels(sampler, arguments);
        else if (info.condition == CGAN_VECTOR)
            vectors_ = npy::read_array<float>(arguments.input, channels, info.input_bytes);
        else
            pixels_ = npy::read_array<std::uint8_t>(
                arguments.input, format_height_and_width(info) + (info.condition == CGAN_MASK ? "" : channels),
                info.input_bytes);
    }

    std::size_t get_cycle_length() const {
        return labels_.size() + (vectors_.size() * sizeof(float) + pixels_.size()) / sampler_.info().input_bytes;
    }

    template <class Pixel>
    std::vector<Pixel> sample_range(std::size_t first, std::size_t count) const {
        const std::uint64_t seed = *arguments_.seed, start = arguments_.start + first;
        const double truncation = arguments_.truncation.value_or(CGAN_MODEL_TRUNCATION);
        const auto sample_inputs = [&](const auto& inputs) {
            return sampler_.sample_inputs<Pixel>(sampler_.info().condition, select_cyclic_rows(inputs, first, count),
                                                 seed, start, truncation);
        };
        if (labels_.empty()) return pixels_.empty() ? sample_inputs(vectors_) : sample_inputs(pixels_);
        return sampler_.sample<Pixel>(select_cyclic_rows(labels_, first, count), seed, start, truncation);
    }

  private:
    template <class Value>
    std::vector<Value> select_cyclic_rows(const std::vector<Value>& values, std::size_t first,
                                          std::size_t count) const {
        const std::size_t size = values.size() / get_cycle_length();
        std::vector<Value> selected(count * size);
        for (std::size_t i = 0; i < count; ++i)
            std::copy_n(&values[(first + i) % get_cycle_length() * size], size, &selected[i * size]);
        return selected;
    }

    const cgan::Sampler& sampler_;
    const Arguments& arguments_;
    cgan::Labels labels_;
    std::vector<float> vectors_;
    std::vector<std::uint8_t> pixels_;
};

template <class Pixel>
void write_images(const cgan::Sampler& sampler, const Arguments& arguments, const BatchSampler& batch_sampler) {
    const std::string temp_path = arguments.output_path + "." + std::to_string(getpid()) + ".partial";
    const std::size_t count = *arguments.count,
                      chunk_size = std::max<std::size_t>(kChunkBytes / sampler.info().image_bytes, 1);
    try {
        std::ofstream file(temp_path, std::ios::binary);
        const std::string channels = ", " + std::to_string(sampler.info().channels);
        const bool is_float = std::is_same_v<Pixel, float>;
        file << npy::format_header(is_float, count,
                                   is_float ? channels + format_height_and_width(sampler.info())
                                            : format_height_and_width(sampler.info()) + channels);
        for (std::size_t first = 0; first < count && file; first += chunk_size) {
            const auto images = batch_sampler.sample_range<Pixel>(first, std::min(chunk_size, count - first));
            file.write(reinterpret_cast<const char*>(images.data()), std::streamsize(images.size() * sizeof(Pixel)));
        }
        if (file) file.close();
        if (!file) throw std::system_error(errno, std::generic_category(), "Cannot write " + arguments.output_path);
        std::filesystem::rename(temp_path, arguments.output_path);
    } catch (...) {
        std::remove(temp_path.c_str());
        throw;
    }
    std::cout << "Wrote " << arguments.output_path << ": " << count << " images, seed " << *arguments.seed << ", on "
              << (sampler.info().device == CGAN_DEVICE_CUDA ? "cuda" : "cpu") << '\n';
}

template <class Pixel>
void run_benchmark(const cgan::Sampler&, const Arguments& arguments, const BatchSampler& batch_sampler) {
    using Clock = std::chrono::steady_clock;
    batch_sampler.sample_range<Pixel>(0, *arguments.count);
    std::vector<double> seconds;
    double total_seconds = 0;
    while (seconds.size() < 3 || total_seconds < *arguments.bench) {
        const auto start_time = Clock::now();
        batch_sampler.sample_range<Pixel>(seconds.size() * *arguments.count, *arguments.count);
        total_seconds += seconds.emplace_back(std::chrono::duration<double>(Clock::now() - start_time).count());
    }
    std::sort(seconds.begin(), seconds.end());
    std::cout << "{\"images_per_second\": " << double(seconds.size() * *arguments.count) / total_seconds
              << ", \"p50_ms\": " << 1000 * seconds[seconds.size() / 2]
              << ", \"p99_ms\": " << 1000 * seconds[seconds.size() * 99 / 100] << "}\n";
}

void run_command(Arguments arguments) {
    cgan::Options options;
    options.threads = arguments.threads;
    options.device = arguments.device;
    if (!arguments.runtime.empty()) options.runtime_path = arguments.runtime.c_str();
    const cgan::Sampler sampler(arguments.model, options);
    const BatchSampler batch_sampler(sampler, arguments);
    const std::size_t min_count = arguments.input.empty() ? std::max<std::size_t>(arguments.requested_classes.size(), 1)
                                                          : batch_sampler.get_cycle_length(),
                      max_count = arguments.bench ? kMaxTimedImages : kMaxImages;
    if (!arguments.count) arguments.count = batch_sampler.get_cycle_length();
    if (*arguments.count < min_count || *arguments.count > max_count)
        throw_usage_error("-n is the total number of images and must be from " + std::to_string(min_count) + " to " +
                          std::to_string(max_count) + ".");
    if (!arguments.seed) {
        std::random_device entropy;
        arguments.seed = std::uniform_int_distribution<std::uint64_t>(0, (std::uint64_t{1} << 53) - 1)(entropy);
    }
    if (sampler.info().format == CGAN_FLOAT32_CHW)
        (arguments.bench ? run_benchmark<float> : write_images<float>)(sampler, arguments, batch_sampler);
    else
        (arguments.bench ? run_benchmark<std::uint8_t> : write_images<std::uint8_t>)(sampler, arguments, batch_sampler);
}

}  // namespace

int main(int argc, char** argv) {
    const std::vector<std::string> tokens(argv + 1, argv + argc);
    if (tokens.empty() || tokens[0] == "--help" || tokens[0] == "-h") {
        std::cout << kUsage;
        return tokens.empty() ? 2 : 0;
    }
    // ONNX Runtime reads this variable when it is loaded. libcgan never modifies the environment, so set it here.
    setenv("ORT_DISABLE_TELEMETRY", "1", 0);
    try {
        run_command(parse_arguments(tokens));
        return 0;
    } catch (const std::exception& error) {
        std::cerr << "Error: " << error.what() << '\n';
        const auto* cgan_error = dynamic_cast<const cgan::Error*>(&error);
        return cgan_error && (cgan_error->status() == CGAN_BAD_ARGUMENT || cgan_error->status() == CGAN_BAD_MODEL) ? 2
                                                                                                                   : 1;
    }
}
