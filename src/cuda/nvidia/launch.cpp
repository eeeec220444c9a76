#include <array>
#include <cstring>

#include "core/fail.hpp"
#include "cuda/nvidia/driver.hpp"

namespace opkiln::cuda {
namespace {

/// The driver's description of a launch, with the attributes that it points to.
class Config {
 public:
  Config(const Launch& launch, StreamHandle stream)
      : config_{launch.grid.x,
                launch.grid.y,
                launch.grid.z,
                launch.block.x,
                launch.block.y,
                launch.block.z,
                static_cast<unsigned>(launch.shared_bytes),
                as_stream(stream),
                attributes_.data(),
                0} {
    if (launch.cluster.count() > 1) {
      add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {launch.cluster.x, launch.cluster.y,
                                                               launch.cluster.z};
    }
  }
  Config(const Config&) = delete;
  Config& operator=(const Config&) = delete;
  ~Config() = default;

  CUlaunchAttributeValue& add(CUlaunchAttributeID id) {
    CUlaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute = {.id = id};
    return attribute.value;
  }
  [[nodiscard]] const CUlaunchConfig* get() const { return &config_; }

 private:
  std::array<CUlaunchAttribute, 3> attributes_;  // Zeroing them all would show in a launch's cost.
  CUlaunchConfig config_;
};

CUfunction function_of(const Module& module, const Launch& launch) {
  return static_cast<CUfunction>(module.entries[launch.entry].function);
}

std::int64_t resident_blocks(const Module& module, const Launch& launch, const Target& target) {
  const ContextGuard guard(*module.gpu, Context::primary);
  int per_sm = 0;
  check(driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, function_of(module, launch),
                                                             static_cast<int>(launch.block.count()),
                                                             launch.shared_bytes),
        "reading a kernel's occupancy");
  const std::int64_t blocks = std::int64_t{per_sm} * target.sm_count;
  if (launch.cluster.count() == 1) return blocks;
  // A cluster must fit in one group of SMs, which can leave some SMs unused.
  int clusters = 0;
  check(driver().cuOccupancyMaxActiveClusters(&clusters, function_of(module, launch),
                                              Config(launch, nullptr).get()),
        "reading a kernel's occupancy");
  return std::min(blocks, clusters * static_cast<std::int64_t>(launch.cluster.count()));
}

CUtensorMapDataType tensor_map_type(DType dtype) {
  // Copies only move bytes, and fill with zeros past the edge.
  switch (size_of(dtype)) {
    case 1:
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2:
      return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4:
      return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default:
      return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }
}

CUtensorMapSwizzle tensor_map_swizzle(int bytes) {
  switch (bytes) {
    case 32:
      return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64:
      return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128:
      return CU_TENSOR_MAP_SWIZZLE_128B;
    default:
      return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

[[gnu::noinline]] void encode_tensor_map(void* map, const TensorMapSpec& spec, void* address) {
  std::array<cuuint64_t, TensorMapSpec::max_rank> shape{};
  std::array<cuuint64_t, TensorMapSpec::max_rank> strides{};
  std::array<cuuint32_t, TensorMapSpec::max_rank> box{};
  constexpr std::array<cuuint32_t, TensorMapSpec::max_rank> every_element{1, 1, 1, 1, 1};
  for (std::size_t axis = 0; axis < spec.shape.size(); ++axis) {
    shape[axis] = static_cast<cuuint64_t>(spec.shape[axis]);
    strides[axis] = static_cast<cuuint64_t>(spec.strides[axis] * size_of(spec.dtype));
    box[axis] = static_cast<cuuint32_t>(spec.box[axis]);
  }
  check(driver().cuTensorMapEncodeTiled(
            static_cast<CUtensorMap*>(map), tensor_map_type(spec.dtype),
            static_cast<cuuint32_t>(spec.shape.size()), address, shape.data(), &strides[1],
            box.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            tensor_map_swizzle(spec.swizzle_bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encoding a tensor map");
}

void apply(const Patch& patch, const Launch& launch, const Bindings& bindings, const Gpu& gpu,
           std::byte* field) {
  if (patch.kind == Patch::Kind::number) {
    const float number = bindings.number(patch.slot);
    std::memcpy(field, &number, sizeof number);
    return;
  }
  if (patch.kind == Patch::Kind::integer) {
    const std::int64_t integer = bindings.integer(patch.slot);
    std::memcpy(field, &integer, sizeof integer);
    return;
  }
  void* base = patch.is_in_workspace() ? bindings.workspace : bindings.pointer(patch.slot);
  void* address =
      base != nullptr ? static_cast<std::byte*>(base) + patch.displacement : gpu.all_ones;
  if (patch.is_map()) {
    encode_tensor_map(field, launch.tensor_maps[patch.tensor_map], address);
  } else {
    std::memcpy(field, static_cast<const void*>(&address), sizeof address);
  }
}

}  // namespace

void check_launch(const Module& module, const Launch& launch, const Target& target) {
  const auto [x, y, z] = launch.grid;
  if (launch.entry >= module.entries.size()) {
    fail(ErrorCode::unsupported, "it launches entry {} of {}", launch.entry, module.entries.size());
  }
  if (launch.grid.count() == 0 || x > 0x7fffffff || y > 0xffff || z > 0xffff) {
    fail(ErrorCode::unsupported, "its grid of {} x {} x {} is empty or past CUDA's limits", x, y,
         z);
  }
  const int static_bytes = module.entries[launch.entry].static_shared_bytes;
  if (std::cmp_greater(launch.shared_bytes, target.shared_memory_per_block - static_bytes)) {
    fail(ErrorCode::unsupported, "it needs {} bytes of shared memory{}, and the device has {}",
         launch.shared_bytes,
         static_bytes > 0 ? fmt::format(" beside {} static ones", static_bytes) : "",
         target.shared_memory_per_block);
  }
  if (launch.cluster.count() > 1 && !target.supports_clusters()) {
    fail(ErrorCode::unsupported, "it needs clusters, which {} lacks", to_string(target));
  }
  if (const auto [cx, cy, cz] = launch.cluster;
      launch.cluster.count() == 0 || x % cx != 0 || y % cy != 0 || z % cz != 0) {
    fail(ErrorCode::unsupported,
         "its cluster of {} x {} x {} does not divide its grid of {} x {} x {}", cx, cy, cz, x, y,
         z);
  }
  if (!launch.cooperative) return;
  const std::int64_t resident = resident_blocks(module, launch, target);
  if (launch.grid.count() > static_cast<std::uint64_t>(resident)) {
    fail(ErrorCode::unsupported,
         "its {} blocks wait on each other, but only {} can be resident on {} SMs",
         launch.grid.count(), resident, target.sm_count);
  }
}

void perform(const Module& module, const Launch& launch, const Bindings& bindings, bool pdl,
             StreamHandle stream) {
  const ContextGuard guard(*module.gpu, Context::callers);
  alignas(Launch::parameter_alignment) std::array<std::byte, Launch::max_parameter_bytes> bytes;
  std::ranges::copy(launch.parameter_bytes(), bytes.begin());
  for (const Patch& patch : launch.patches) {
    apply(patch, launch, bindings, *module.gpu, &bytes[patch.offset]);
  }
  Config config(launch, stream);
  if (launch.cooperative) {
    config.add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  } else if (pdl && launch.waits_for_predecessor && module.gpu->target.supports_pdl()) {
    config.add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  }
  void* parameter = bytes.data();
  const Module::Entry& entry = module.entries[launch.entry];
  auto* code = static_cast<CUfunction>(guard.is_primary() ? entry.function : entry.kernel);
  check(module.gpu->api->cuLaunchKernelEx(config.get(), code, &parameter, nullptr),
        "launching a kernel");
}

}  // namespace opkiln::cuda
