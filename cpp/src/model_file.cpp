#include "model_file.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <sstream>

#include "sha256.hpp"
#include "status_error.hpp"

namespace cgan::detail {
namespace {

using nlohmann::json;

constexpr int kFormatVersion = 3, kNoiseVersion = 1;
constexpr std::size_t kMaxBytes = 0x7fffffff;  // Protobuf's limit.
constexpr std::size_t kHashLength = 64;
constexpr std::size_t kHashEntryLength = kHashLength + 17;  // Includes the key and the protobuf framing.
constexpr std::int64_t kMaxAxisSize = 1 << 16;

void validate_file_size(const std::string& name, std::uintmax_t bytes) {
    if (bytes > kMaxBytes) throw_error(CGAN_BAD_MODEL, name, " is not a cgan model: it is larger than 2 GiB.");
}

// Verifies the checksum of `content` and returns its metadata as JSON text.
std::string extract_metadata(const std::string& name, std::string_view content) {
    if (content.substr(0, 4) == "PK\x03\x04")
        throw_error(CGAN_BAD_MODEL, name, " is not a model file. If it is a checkpoint, run: cgan export ", name);
    const std::size_t start = content.rfind("{\"format_version\":");
    if (start == content.npos || content.size() - start < kHashEntryLength)
        throw_error(CGAN_BAD_MODEL, name, " is not a cgan model, or is truncated. `cgan export` writes model files.");
    const std::size_t hashed_length = content.size() - kHashLength;
    if (compute_sha256_hex(content.substr(0, hashed_length)) != content.substr(hashed_length))
        throw_error(CGAN_BAD_MODEL, name,
                    " is corrupt or was modified: its checksum does not match. Copy or export it again.");
    return std::string(content.substr(start, content.size() - kHashEntryLength - start));
}

std::int64_t parse_int(const json& value, std::int64_t minimum, std::int64_t maximum) {
    if (!value.is_number_integer() || value.get<std::int64_t>() < minimum || value.get<std::int64_t>() > maximum)
        throw std::invalid_argument("a value is out of range: expected an integer from " + std::to_string(minimum) +
                                    " to " + std::to_string(maximum));
    return value.get<std::int64_t>();
}

// Derives the accepted range of each vector column from its training range [low, high]. See docs/model-file.md.
void set_vector_limits(Condition& condition, const std::vector<double>& low, const std::vector<double>& high) {
    constexpr double kMarginFactor = 3;
    if (low.size() * sizeof(float) != condition.bytes || high.size() != low.size())
        throw std::invalid_argument("condition.low and condition.high must have one value per vector column");
    std::vector<double> spans;
    for (std::size_t i = 0; i < low.size(); ++i) spans.push_back(high[i] - low[i]);
    std::sort(spans.begin(), spans.end());
    const double median = (spans[(spans.size() - 1) / 2] + spans[spans.size() / 2]) / 2;
    for (std::size_t i = 0; i < low.size(); ++i) {
        const double margin = kMarginFactor * std::max(high[i] - low[i], median);
        condition.minimum.push_back(low[i] - margin);
        condition.maximum.push_back(high[i] + margin);
    }
}

Condition parse_condition(const json& metadata) {
    Condition condition;
    condition.name = metadata.at("name").get<std::string>();
    const std::string& name = condition.name;
    condition.type = name == "input" ? CGAN_INPUT_IMAGE : name == "mask" ? CGAN_MASK : CGAN_VECTOR;
    const bool is_vector = condition.type == CGAN_VECTOR;
    if ((is_vector && name != "vector") || metadata.at("shape").size() != (is_vector ? 1u : name == "mask" ? 2u : 3u))
        throw std::invalid_argument("condition has an unknown name or the wrong number of axes");
    condition.bytes = is_vector ? sizeof(float) : 1;
    for (const json& axis : metadata.at("shape"))
        condition.bytes *= condition.shape.emplace_back(parse_int(axis, 1, kMaxAxisSize));
    if (condition.bytes > kMaxBytes) throw std::invalid_argument("condition.shape is too large");
    if (condition.type == CGAN_MASK)
        for (const json& value : metadata.at("values")) condition.mask_values.set(parse_int(value, 0, 255));
    if (is_vector)
        set_vector_limits(condition, metadata.at("low").get<std::vector<double>>(),
                          metadata.at("high").get<std::vector<double>>());
    return condition;
}

Distribution parse_distribution(const json& noise) {
    if (const json& name = noise.at("distribution"); noise.at("version") == kNoiseVersion) {
        if (name == "normal") return Distribution::normal;
        if (name == "uniform") return Distribution::uniform;
        if (name == "uniform01") return Distribution::uniform01;
        if (name == "scaled" && noise.at("truncation").is_number()) return Distribution::scaled;
    }
    throw std::invalid_argument("noise has an unknown version or distribution");
}

void parse_metadata(ModelFile& model, const json& metadata) {
    constexpr auto kMax = std::numeric_limits<std::int64_t>::max();
    if (const auto version = parse_int(metadata.at("format_version"), 1, kMax); version > kFormatVersion)
        throw_error(CGAN_BAD_MODEL, model.name, " has model format ", version, "; this library reads up to ",
                    kFormatVersion, ". Upgrade libcgan.");
    const json &noise = metadata.at("noise"), &output = metadata.at("output"), &inputs = metadata.at("inputs");
    model.distribution = parse_distribution(noise);
    const json& truncation = noise.at("truncation");
    model.truncation = truncation.is_null() ? std::numeric_limits<double>::infinity() : truncation.get<double>();
    model.classes = metadata.at("classes").get<std::vector<std::string>>();
    for (const json& input : inputs)
        if (input.at("name") == "z") model.z_dim = parse_int(input.at("shape").at(0), 1, kMaxAxisSize);
    model.has_float_output = output.at("dtype") == "float32";
    model.condition.class_count = model.classes.size();
    if (metadata.contains("condition")) model.condition = parse_condition(metadata.at("condition"));
    if (model.classes.empty() == (model.condition.type == CGAN_LABEL) || !model.z_dim || !(model.truncation > 0) ||
        output.at("shape").size() != 3 || metadata.at("layout") != (model.has_float_output ? "NCHW" : "NHWC"))
        throw std::invalid_argument("classes, inputs, output or truncation do not describe a generator");
    model.image_bytes = model.has_float_output ? sizeof(float) : 1;
    for (const json& axis : output.at("shape"))
        model.image_bytes *= model.shape.emplace_back(parse_int(axis, 1, kMaxAxisSize));
    if (model.image_bytes > kMaxBytes) throw std::invalid_argument("output.shape is too large");
    model.target = metadata.at("target").get<std::string>();
    model.precision = metadata.at("precision").get<std::string>();
    model.working_bytes = parse_int(metadata.at("working_bytes"), 1, kMax);
    model.weight_bytes = parse_int(metadata.at("weight_bytes"), 0, kMax);
}

}  // namespace

ModelFile::ModelFile(std::string name_, std::string content_) : name(std::move(name_)), content(std::move(content_)) {
    const std::string metadata_text = extract_metadata(name, content);
    sha256 = content.substr(content.size() - kHashLength);
    try {
        parse_metadata(*this, json::parse(metadata_text));
    } catch (const json::exception& error) {
        throw_error(CGAN_BAD_MODEL, name, " has invalid metadata: ", error.what(), ".");
    } catch (const std::invalid_argument& error) {
        throw_error(CGAN_BAD_MODEL, name, " has invalid metadata: ", error.what(), ".");
    }
}

ModelFile ModelFile::from_path(const std::string& path) {
    std::error_code error;
    const std::uintmax_t size = std::filesystem::file_size(path, error);
    if (error) throw_error(CGAN_BAD_MODEL, "Cannot read the model ", path, ": ", error.message(), ".");
    validate_file_size(path, size);
    std::string content(size, '\0');
    std::ifstream file(path, std::ios::binary);
    if (!file)
        throw_error(CGAN_BAD_MODEL, "Cannot read the model ", path, ": ", std::generic_category().message(errno), ".");
    content.resize(file.read(content.data(), static_cast<std::streamsize>(size)).gcount());
    return {path, std::move(content)};
}

ModelFile ModelFile::from_memory(std::string_view content) {
    const std::string name = "The model in memory";
    validate_file_size(name, content.size());
    return {name, std::string(content)};
}

std::optional<ReferencePixels> ModelFile::parse_reference_pixels() const {
    const std::size_t start = content.rfind("{\"cgan.reference\":");
    if (start == content.npos) return std::nullopt;
    try {
        json entry;
        std::istringstream(content.substr(start)) >> entry;
        const auto& values = entry.at("cgan.reference");
        ReferencePixels reference{values.at("patterns"), values.at("pixels"), values.at("stride")};
        bool is_valid = reference.stride && !reference.pixels.empty();
        is_valid = is_valid && reference.pixels.size() == reference.patterns.size();
        for (std::size_t i = 0; is_valid && i < reference.pixels.size(); ++i)
            is_valid = !reference.patterns[i].empty() &&
                       reference.pixels[i].size() == (get_values_per_image() - 1) / reference.stride + 1;
        if (is_valid) return reference;
    } catch (const json::exception&) {
    }
    throw_error(CGAN_BAD_MODEL, name, " has an invalid cgan.reference entry. Export it again.");
}

}  // namespace cgan::detail
