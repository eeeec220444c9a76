// Modules, functions and launches.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <span>

#include "cubin.hpp"
#include "machine.hpp"

using standin::current_context;
using standin::in_context;
using standin::machine;

namespace {

unsigned count(const standin::Dims& dims) { return dims[0] * dims[1] * dims[2]; }

template <class Body>
CUresult with_function(CUfunction function, CUstream stream, const Body& body) {
  return in_context(stream, [&] {
    const bool is_here = function->is_kernel
                             ? function->context->device == current_context()->device
                             : function->context == current_context();
    return is_here ? body() : CUDA_ERROR_INVALID_HANDLE;
  });
}

/// By threads and shared memory; registers are not counted.
unsigned blocks_per_sm(unsigned threads, std::size_t shared_bytes) {
  constexpr std::size_t reserved = 1024;
  const std::size_t by_memory =
      (current_context()->shared_bytes_per_block + reserved) / (shared_bytes + reserved);
  return std::min({32U, 2048 / threads, static_cast<unsigned>(by_memory)});
}

unsigned resident_blocks(const standin::Launch& launch) {
  return blocks_per_sm(count(launch.block), launch.shared_bytes) * current_context()->sm_count;
}

standin::Launch launch_from(const CUlaunchConfig& config) {
  standin::Launch launch{.device = current_context()->device,
                         .in_primary_context = current_context() != &machine().other_context,
                         .stream = config.hStream,
                         .grid = {config.gridDimX, config.gridDimY, config.gridDimZ},
                         .block = {config.blockDimX, config.blockDimY, config.blockDimZ},
                         .shared_bytes = config.sharedMemBytes,
                         .captured = standin::is_capturing(config.hStream)};
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    const CUlaunchAttributeValue& value = attribute.value;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      launch.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) {
      launch.cooperative = value.cooperative != 0;
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      launch.pdl = value.programmaticStreamSerializationAllowed != 0;
    }
  }
  return launch;
}

CUresult verdict_on(const standin::Launch& launch, const CUfunc_st& function) {
  if (std::ranges::count(launch.grid, 0U) > 0 || count(launch.block) == 0 ||
      count(launch.block) > 1024 || launch.shared_bytes > function.shared_bytes_allowed) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (current_context()->architecture < 90 && (launch.pdl || count(launch.cluster) > 1)) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (count(launch.cluster) > function.cluster_size_allowed) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  for (std::size_t axis = 0; axis < launch.grid.size(); ++axis) {
    if (launch.grid[axis] % launch.cluster[axis] != 0) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  }
  if (launch.cooperative && count(launch.grid) > resident_blocks(launch)) {
    return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  }
  return CUDA_SUCCESS;
}

void print(const standin::Launch& launch) {
  if (std::getenv("STANDIN_PRINT") == nullptr) return;
  std::printf("launch %s", std::string(launch.function).c_str());
  for (const standin::Dims& dims : {launch.grid, launch.block, launch.cluster}) {
    std::printf(" %ux%ux%u", dims[0], dims[1], dims[2]);
  }
  std::printf(" %u %s%s ", launch.shared_bytes, launch.pdl ? "overlapped" : "in_order",
              launch.cooperative ? ",cooperative" : "");
  for (const std::byte byte : std::span(launch.parameter_bytes).first(launch.parameter_size)) {
    std::printf("%02x", static_cast<unsigned>(byte));
  }
  std::printf("\n");
  static_cast<void>(std::fflush(stdout));
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return in_context(nullptr, [&] {
    if (standin::violates_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    const std::optional<standin::Cubin> cubin = standin::read_cubin(image);
    if (!cubin) return CUDA_ERROR_INVALID_IMAGE;
    if (cubin->architecture != current_context()->architecture) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    *module = &machine().modules.emplace_back();
    for (const auto& [name, size] : cubin->parameter_sizes) {
      (*module)->functions[name] = {current_context(), name, size};
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return in_context(nullptr, [&] {
    for (auto& [name, function] : module->functions) function.context = nullptr;
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return in_context(nullptr, [&] {
    if (!module->functions.contains(name)) return CUDA_ERROR_NOT_FOUND;
    *function = &module->functions.at(name);
    return CUDA_SUCCESS;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return with_function(function, nullptr, [&] {
    *value = 0;
    return attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? CUDA_SUCCESS
                                                            : CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return with_function(function, nullptr, [&] {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
        value <= current_context()->shared_bytes_per_block) {
      function->shared_bytes_allowed = value;
    } else if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
      function->cluster_size_allowed = value != 0 ? 16 : 8;
    } else {
      return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option* /*jit_options*/,
                           void** /*jit_values*/, unsigned /*jit_count*/,
                           CUlibraryOption* /*options*/, void** /*values*/, unsigned /*count*/) {
  return cuModuleLoadData(reinterpret_cast<CUmodule*>(library), image);
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  CUfunction found = nullptr;
  const CUresult result = cuModuleGetFunction(&found, reinterpret_cast<CUmodule>(library), name);
  if (result == CUDA_SUCCESS) found->is_kernel = true;
  *kernel = reinterpret_cast<CUkernel>(found);
  return result;
}

CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel kernel,
                              CUdevice /*device*/) {
  return cuFuncGetAttribute(value, attribute, reinterpret_cast<CUfunction>(kernel));
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice /*device*/) {
  return cuFuncSetAttribute(reinterpret_cast<CUfunction>(kernel), attribute, value);
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  return in_context(nullptr, [&] {
    *function = &machine().functions_of_kernels.emplace_back(*reinterpret_cast<CUfunction>(kernel));
    (*function)->is_kernel = false;
    (*function)->context = current_context();
    return CUDA_SUCCESS;
  });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     std::size_t shared_bytes) {
  return with_function(function, nullptr, [&] {
    if (threads <= 0) return CUDA_ERROR_INVALID_VALUE;
    *blocks = static_cast<int>(blocks_per_sm(threads, shared_bytes));
    return CUDA_SUCCESS;
  });
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function,
                                      const CUlaunchConfig* config) {
  return with_function(function, nullptr, [&] {
    const standin::Launch launch = launch_from(*config);
    *clusters = static_cast<int>(resident_blocks(launch) / count(launch.cluster));
    return CUDA_SUCCESS;
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* shape, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return in_context(nullptr, [&] {
    if (rank < 2) return CUDA_ERROR_NOT_SUPPORTED;
    if (reinterpret_cast<std::uintptr_t>(map) % 64 != 0 ||
        reinterpret_cast<std::uintptr_t>(address) % 16 != 0 || strides[0] % 16 != 0) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    const standin::TensorMap contents{address, {shape[0], shape[1]}, strides[0], {box[0], box[1]}};
    std::memcpy(static_cast<void*>(map), &contents, sizeof(contents));
    // All else goes into one word, so that maps with equal bytes had equal arguments.
    cuuint64_t& rest = reinterpret_cast<cuuint64_t*>(map)[sizeof(contents) / sizeof(cuuint64_t)];
    const auto mix = [&](auto... values) { ((rest = (rest * 1000003) + values), ...); };
    rest = rank;
    mix(type, interleave, swizzle, promotion, fill);
    for (cuuint32_t axis = 0; axis < rank; ++axis) {
      mix(shape[axis], axis > 0 ? strides[axis - 1] : 0, box[axis], steps[axis]);
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** /*extra*/) {
  return with_function(function, config->hStream, [&] {
    standin::Launch launch = launch_from(*config);
    if (const CUresult verdict = verdict_on(launch, *function); verdict != CUDA_SUCCESS) {
      return verdict;
    }
    launch.function = function->name;
    launch.parameter_size = function->parameter_size;
    std::memcpy(launch.parameter_bytes.data(), parameters[0], launch.parameter_size);
    machine().log.push_back(launch);
    print(launch);
    if (launch.captured) config->hStream->graph.launches.push_back(launch);
    return CUDA_SUCCESS;
  });
}
