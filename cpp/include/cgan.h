/* The C API of libcgan, which samples labeled images from a cgan model file.
 *
 * Every function that can fail returns a cgan_status, and cgan_last_error() then returns the error message. No function
 * throws, the caller owns every buffer, and a sampler is thread-safe. Strings are UTF-8.
 */
#ifndef CGAN_H
#define CGAN_H

#include <stddef.h>
#include <stdint.h>

#define CGAN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

struct OrtApiBase;

typedef struct cgan_sampler cgan_sampler;

typedef enum cgan_status {
    CGAN_OK = 0,
    CGAN_BAD_ARGUMENT = 1,
    CGAN_SHORT_BUFFER = 2,
    CGAN_BAD_MODEL = 3,  /* The file is unreadable, corrupt, not a cgan model, or of a newer format version. */
    CGAN_NO_RUNTIME = 4, /* ONNX Runtime is missing or too old. */
    CGAN_NO_DEVICE = 5,
    CGAN_OUT_OF_MEMORY = 6,
    CGAN_FAILED = 7
} cgan_status;

/* CGAN_DEVICE_AUTO selects the GPU if the model was exported for CUDA and a GPU is usable, and otherwise the CPU. */
enum { CGAN_DEVICE_AUTO = 0, CGAN_DEVICE_CPU = 1, CGAN_DEVICE_CUDA = 2 };

enum {
    CGAN_UINT8_HWC = 0,  /* An image is uint8 [height, width, channels]. */
    CGAN_FLOAT32_CHW = 1 /* An image is float [channels, height, width] in [-1, 1]. */
};

/* The condition type: the input, other than noise, that the model takes for each image. */
enum {
    CGAN_LABEL = 0,
    CGAN_INPUT_IMAGE = 1, /* uint8 [height, width, input_channels]. */
    CGAN_MASK = 2,        /* uint8 [height, width]. */
    CGAN_VECTOR = 3       /* float [input_channels]. */
};

/* Initialize with CGAN_OPTIONS_INIT. Zero selects a field's default, and later releases only append fields. */
typedef struct cgan_options {
    size_t size;
    int32_t threads; /* Default: the CPU count, limited by the affinity mask and the cgroup quota. */
    int32_t device;
    const char* runtime_path;             /* The path of ONNX Runtime's shared library. */
    const struct OrtApiBase* runtime_api; /* Instead of runtime_path: the application's OrtGetApiBase(). */
} cgan_options;

#define CGAN_OPTIONS_INIT {sizeof(cgan_options), 0, CGAN_DEVICE_AUTO, NULL, NULL}

/* Initialize with CGAN_INFO_INIT. The strings are valid until the sampler is closed. */
typedef struct cgan_info {
    size_t size;
    int64_t classes;
    int32_t height, width, channels;
    int32_t format; /* CGAN_UINT8_HWC or CGAN_FLOAT32_CHW. */
    size_t image_bytes;
    size_t z_dim;
    const char* sha256;
    const char* runtime_version;
    int32_t condition; /* The condition type. Unless it is CGAN_LABEL, `classes` is 0. */
    int32_t input_channels;
    size_t input_bytes;
    int32_t device;     /* The selected device: CGAN_DEVICE_CPU or CGAN_DEVICE_CUDA. */
    const char* target; /* The export target: "cpu", "cuda" or "portable". */
} cgan_info;

#define CGAN_INFO_INIT {sizeof(cgan_info), 0, 0, 0, 0, 0, 0, 0, NULL, NULL, 0, 0, 0, 0, NULL}

/* A `truncation` that selects the value set at export, if any. INFINITY disables truncation. */
#define CGAN_MODEL_TRUNCATION 0.0

/* Returns the calling thread's last error message, which is valid until that thread's next error. */
CGAN_API const char* cgan_last_error(void);

/* Opens the model file at `path`. `options` may be NULL. On failure, *sampler is NULL. */
CGAN_API cgan_status cgan_open(const char* path, const cgan_options* options, cgan_sampler** sampler);

/* Like cgan_open, from the contents of a model file. The library copies the `model` buffer. */
CGAN_API cgan_status cgan_open_memory(const void* model, size_t model_bytes, const cgan_options* options,
                                      cgan_sampler** sampler);

/* Frees the sampler, which no other call may be using. `sampler` may be NULL. */
CGAN_API void cgan_close(cgan_sampler* sampler);

CGAN_API cgan_status cgan_get_info(const cgan_sampler* sampler, cgan_info* info);

/* Convert between a class name and its label, which is its index. *name is valid until the sampler is closed. */
CGAN_API cgan_status cgan_class_name(const cgan_sampler* sampler, int64_t label, const char** name);
CGAN_API cgan_status cgan_label(const cgan_sampler* sampler, const char* name, int64_t* label);

/* Generates one image per label. Image i uses the noise of `seed` at index start + i.
 * `images` must hold count * image_bytes bytes. It is not modified if an argument is invalid. */
CGAN_API cgan_status cgan_sample(cgan_sampler* sampler, const int64_t* labels, size_t count, uint64_t seed,
                                 uint64_t start, double truncation, void* images, size_t images_bytes);

/* Like cgan_sample, with noise `z` from the caller. `z_count` must equal count * z_dim. */
CGAN_API cgan_status cgan_sample_noise(cgan_sampler* sampler, const int64_t* labels, size_t count, const float* z,
                                       size_t z_count, void* images, size_t images_bytes);

/* Like cgan_sample and cgan_sample_noise, for a model without classes. `condition` is the type of `inputs` and must
 * equal the model's condition type. `inputs_bytes` must equal count * input_bytes. */
CGAN_API cgan_status cgan_sample_inputs(cgan_sampler* sampler, int32_t condition, const void* inputs,
                                        size_t inputs_bytes, size_t count, uint64_t seed, uint64_t start,
                                        double truncation, void* images, size_t images_bytes);
CGAN_API cgan_status cgan_sample_inputs_noise(cgan_sampler* sampler, int32_t condition, const void* inputs,
                                              size_t inputs_bytes, size_t count, const float* z, size_t z_count,
                                              void* images, size_t images_bytes);

/* Writes the noise that cgan_sample uses to `z`, for example to interpolate it. `z_count` must be at least
 * count * z_dim. There is no model argument, so a `truncation` of 0 disables truncation. A BigGAN-deep model multiplies
 * the noise of truncation 2 by its own truncation. The distribution is always normal, so the result does not apply to a
 * model exported with uniform noise. */
CGAN_API cgan_status cgan_noise(uint64_t seed, uint64_t start, size_t count, size_t z_dim, double truncation, float* z,
                                size_t z_count);

#ifdef __cplusplus
}
#endif

#endif
