/* The C ABI: a few fixed functions that reach every op. C99, with no dependency.
 *
 * Nothing here changes its layout or meaning. A later release adds ops, value tags, option names,
 * requests, JSON fields and trailing fields of opkiln_run_options, and an earlier one refuses what
 * it does not know. Every function is thread-safe, and borrows its arguments only while it runs
 * unless it says otherwise. */
#ifndef OPKILN_H
#define OPKILN_H

#include <stddef.h>
#include <stdint.h>

#include "opkiln/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors --------------------------------------------------------------------------------- */

typedef int32_t opkiln_status;
enum {
  OPKILN_OK = 0,
  OPKILN_ERROR_INVALID_ARGUMENT = 1,
  OPKILN_ERROR_UNSUPPORTED = 2, /* A valid call that the named kernel or plan cannot run. */
  OPKILN_ERROR_UNAVAILABLE = 3, /* A driver, GPU or compiler is missing or switched off. */
  OPKILN_ERROR_COMPILE_FAILED = 4,
  OPKILN_ERROR_CAPTURING = 5, /* Not allowed while a graph is being captured. */
  OPKILN_ERROR_DEVICE = 6,
  OPKILN_ERROR_IO = 7,
  OPKILN_ERROR_OUT_OF_MEMORY = 8,
  OPKILN_ERROR_INTERNAL = 9
};

/* The message of this thread's latest failure, valid until its next. Never null. */
OPKILN_API const char* opkiln_last_error(void);

/* Grows when a release adds a function or a field. Compare it with the header's. */
#define OPKILN_ABI_VERSION 1
OPKILN_API int32_t opkiln_abi_version(void);

/* ---- Tensors, laid out and numbered as in DLPack: a DLTensor* may be cast -------------------- */

enum {
  /* No memory. A fake's data + byte_offset states only its alignment, and null is aligned. */
  OPKILN_DEVICE_FAKE = 0,
  OPKILN_DEVICE_CPU = 1,
  OPKILN_DEVICE_CUDA = 2
};

typedef struct opkiln_device {
  int32_t type;
  int32_t index;
} opkiln_device;

enum {
  OPKILN_DTYPE_INT = 0,
  OPKILN_DTYPE_UINT = 1,
  OPKILN_DTYPE_FLOAT = 2,
  OPKILN_DTYPE_BFLOAT = 4,
  OPKILN_DTYPE_BOOL = 6,
  OPKILN_DTYPE_FLOAT8_E4M3FN = 10,
  OPKILN_DTYPE_FLOAT8_E5M2 = 12,
  OPKILN_DTYPE_FLOAT8_E8M0FNU = 14
};

/* bfloat16 is {OPKILN_DTYPE_BFLOAT, 16, 1}, and bool is {OPKILN_DTYPE_BOOL, 8, 1}. */
typedef struct opkiln_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} opkiln_dtype;

typedef struct opkiln_tensor {
  void* data;
  opkiln_device device;
  int32_t ndim;
  opkiln_dtype dtype;
  const int64_t* shape;
  const int64_t* strides; /* In elements. Null is row-major. */
  uint64_t byte_offset;
} opkiln_tensor;

/* ---- Calls ---------------------------------------------------------------------------------- */

enum {
  OPKILN_VALUE_NONE = 0,
  OPKILN_VALUE_TENSOR = 1,
  OPKILN_VALUE_NUMBER = 2,
  OPKILN_VALUE_INTEGER = 3,
  OPKILN_VALUE_FLAG = 4, /* In `integer`; zero is false. */
  OPKILN_VALUE_TEXT = 5,
  OPKILN_VALUE_DTYPE = 6,
  OPKILN_VALUE_STREAM = 7, /* For options. */
  OPKILN_VALUE_INTEGERS = 8
};

/* A list of at most 8, such as the sides of a block. */
typedef struct opkiln_integers {
  const int64_t* values;
  size_t count;
} opkiln_integers;

/* An argument, an operand or an option: {"eps", OPKILN_VALUE_NUMBER, {.number = 1e-5}}. */
typedef struct opkiln_value {
  const char* name;
  int32_t tag;
  union {
    const opkiln_tensor* tensor;
    double number;
    int64_t integer;
    const char* text;
    opkiln_dtype dtype;
    void* stream;
    const opkiln_integers* integers;
  } as;
} opkiln_value;

typedef struct opkiln_call {
  const char* op;
  const opkiln_value* arguments; /* In any order. One that is left out takes its default. */
  size_t argument_count;
  const opkiln_value* operands; /* The names that an expression uses, for ops that take one. */
  size_t operand_count;
  const opkiln_tensor* outputs; /* One for each result. Only a run needs them. */
  size_t output_count;
} opkiln_call;

/* A null pointer to this means the default stream and no workspace. */
typedef struct opkiln_run_options {
  size_t struct_size; /* sizeof(opkiln_run_options) */
  void* stream;       /* A CUstream or cudaStream_t of the device's primary context. */
  void* workspace;    /* On the tensors' device, aligned to 16, used by one run at a time. */
  size_t workspace_size;
} opkiln_run_options;

/* Compiles, plans and runs in one line, and remembers the plan for this thread. */
OPKILN_API opkiln_status opkiln_run(const opkiln_call* call, const opkiln_run_options* options);

/* Checks a call and gives its results as fakes, valid until this thread infers again. */
OPKILN_API opkiln_status opkiln_infer(const opkiln_call* call, const opkiln_tensor** results,
                                      size_t* result_count);

/* ---- Plans: running one never compiles, allocates, locks or synchronises --------------------- */

typedef struct opkiln_plan opkiln_plan;

/* Options:
 *   target            text    "cpu" or "cuda:1": the device that a call of fakes is for
 *   kernel            text    instead of the one that selection would choose
 *   up_to             flag    serve every smaller size of the dynamic axes too
 *   stream            stream  refuse to compile while this stream is being captured
 *   artifact          text    a file that "compile" saved, instead of the caches
 *   assume_supported  flag    do not ask the named kernel whether it supports the call */
OPKILN_API opkiln_status opkiln_plan_create(const opkiln_call* call, const opkiln_value* options,
                                            size_t option_count, opkiln_plan** plan);
/* Like every destroy function, it ignores null. */
OPKILN_API void opkiln_plan_destroy(opkiln_plan* plan);

/* Either result may be null. The name lives as long as the library. */
OPKILN_API opkiln_status opkiln_plan_describe(const opkiln_plan* plan, const char** kernel,
                                              size_t* workspace_size);
/* Once for each workspace, before its first run. */
OPKILN_API opkiln_status opkiln_plan_initialize_workspace(const opkiln_plan* plan,
                                                          const opkiln_run_options* options);

/* `inputs` are the planned call's tensors: parameters in declared order, then operands. Numbers
 * keep their planned values. */
OPKILN_API opkiln_status opkiln_plan_run(const opkiln_plan* plan, const opkiln_tensor* inputs,
                                         size_t input_count, const opkiln_tensor* outputs,
                                         size_t output_count, const opkiln_run_options* options);
/* Takes the numbers from the call too. */
OPKILN_API opkiln_status opkiln_plan_run_call(const opkiln_plan* plan, const opkiln_call* call,
                                              const opkiln_run_options* options);

/* ---- Programs: many calls, recorded in Python or C++ and saved ----------------------------- */

typedef struct opkiln_program opkiln_program;

/* Needs no NVRTC or cache. With a `constant_count` of 0 the program takes the file's constants.
 * Otherwise it uses the memory of `constants`, which must outlive it. */
OPKILN_API opkiln_status opkiln_program_load(const char* path, const opkiln_tensor* constants,
                                             size_t constant_count, opkiln_program** program);
OPKILN_API void opkiln_program_destroy(opkiln_program* program);

/* Loads the code and the constants on a device, as its first run there would. `workspace_size` may
 * be null. */
OPKILN_API opkiln_status opkiln_program_prepare(const opkiln_program* program, opkiln_device device,
                                                size_t* workspace_size);
/* The outputs that a run on these inputs needs, as fakes that live as long as the program. */
OPKILN_API opkiln_status opkiln_program_infer(const opkiln_program* program,
                                              const opkiln_tensor* inputs, size_t input_count,
                                              const opkiln_tensor** outputs, size_t* output_count);
/* Once for each workspace, before its first run. */
OPKILN_API opkiln_status opkiln_program_initialize_workspace(const opkiln_program* program,
                                                             opkiln_device device,
                                                             const opkiln_run_options* options);
/* Launches the list that was recorded for the inputs' shapes. It can be captured. */
OPKILN_API opkiln_status opkiln_program_run(const opkiln_program* program,
                                            const opkiln_tensor* inputs, size_t input_count,
                                            const opkiln_tensor* outputs, size_t output_count,
                                            const opkiln_run_options* options);

/* ---- Everything that is not on the launch path ----------------------------------------------- */

/* Carries out a request. `*json` is its answer, valid until this thread's next request; `json` may
 * be null. `call` must be null for these:
 *
 *   request   options               answer
 *   version                         the release and the ABI version
 *   doctor                          what this machine has and lacks, with cures
 *   stats                           compiles and cache hits
 *   ops                             the names of the ops
 *   op        op                    its parameters, results, axes and workloads
 *   example   op, workload, axes.*  a workload's call, with fakes for tensors
 *   target    target                the normalised name and its limits
 *   artifact  path                  a saved artifact's key, source and resource report
 *   load_bundle  path               null; kernels now come from that bundle
 *   define    definition            the name of the op that this JSON defines
 *   add_kernel  op, definition      null; the op now has the kernel that this JSON defines
 *   options   batch_invariant, jit, pdl, sm_limit, kernels.*
 *                                   this thread's settings, after changing those given;
 *                                   kernels.OP names a kernel, or is NONE to choose again
 *
 * These are about `call`, whose tensors may be fakes for all but the last:
 *
 *   roofline                                  flops and bytes
 *   explain      target                       each kernel's metadata and status, best first
 *   compile      target, kernel, path         the artifact, saved if a path is given
 *   check        device, kernel, stream, seed the comparison with the reference
 *   profile      device, kernel, stream, seed time, rates and roofline share
 *   autotune     device, stream, seed         the winner, which selection now prefers
 *   fill_random  stream, seed                 null; it gives the inputs valid random values
 *
 * seed, sm_limit and axes.NAME are integers; batch_invariant, jit and pdl are flags; stream is a
 * stream; the rest are text. */
OPKILN_API opkiln_status opkiln_request(const char* request, const opkiln_call* call,
                                        const opkiln_value* options, size_t option_count,
                                        const char** json);

/* Fills `table`, positions * width floats in host memory, with the cos_sin of the rope ops.
 * `scaling` is null, or the JSON of a Hugging Face config's rope_scaling or rope_parameters. A
 * rope_theta there replaces a base of 10000, and must equal any other. */
OPKILN_API opkiln_status opkiln_rope_table(int64_t positions, int64_t width, double base,
                                           const char* scaling, float* table);

/* The same from the JSON of a model's whole config. `layer_type` is null, or as "full_attention".
 * Any output may be null, so ask for `width` first. `table` takes positions * width floats, and
 * `pair_axes` width / 2 entries, all zero if the model's positions have one axis. */
OPKILN_API opkiln_status opkiln_rope_from_config(const char* config, const char* layer_type,
                                                 int64_t positions, int64_t* width, float* table,
                                                 int32_t* pair_axes);

/* ---- Devices, for a program without the CUDA toolkit. All of it works on the CPU too --------- */

typedef struct opkiln_buffer opkiln_buffer;
typedef struct opkiln_stream opkiln_stream;
typedef struct opkiln_graph opkiln_graph;

/* "cpu", "cuda" or "cuda:1". Null gives the current GPU if it is usable, else the CPU. */
OPKILN_API opkiln_status opkiln_find_device(const char* name, opkiln_device* device);

/* `*data` is uninitialised, aligned to 256 bytes, and lives until the buffer is destroyed. */
OPKILN_API opkiln_status opkiln_buffer_create(opkiln_device device, size_t size,
                                              opkiln_buffer** buffer, void** data);
OPKILN_API void opkiln_buffer_destroy(opkiln_buffer* buffer);

/* In stream order. Either side may be host memory; synchronise before reading or reusing that. */
OPKILN_API opkiln_status opkiln_copy(opkiln_device device, void* to, const void* from, size_t size,
                                     void* stream);
OPKILN_API opkiln_status opkiln_fill(opkiln_device device, void* to, uint8_t byte, size_t size,
                                     void* stream);
OPKILN_API opkiln_status opkiln_synchronize(opkiln_device device, void* stream);

/* `*handle` is what every `void* stream` takes. It does not synchronise with the default stream. */
OPKILN_API opkiln_status opkiln_stream_create(opkiln_device device, opkiln_stream** stream,
                                              void** handle);
OPKILN_API void opkiln_stream_destroy(opkiln_stream* stream);

/* Captures what `work` puts on the stream; a status other than OPKILN_OK is passed on. The CPU
 * calls `work` on each launch instead, so `context` must outlive the graph. */
OPKILN_API opkiln_status opkiln_graph_create(const opkiln_stream* stream,
                                             opkiln_status (*work)(void* context), void* context,
                                             opkiln_graph** graph);
/* On the stream that it was captured from. */
OPKILN_API opkiln_status opkiln_graph_launch(const opkiln_graph* graph);
OPKILN_API void opkiln_graph_destroy(opkiln_graph* graph);

#ifdef __cplusplus
}
#endif

#endif
