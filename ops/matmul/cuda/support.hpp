// Host code that the CUDA products of matmul, int4 and moe share.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "cuda/instantiate.hpp"
#include "ops/matmul/product.hpp"

namespace opkiln::matmul {

using cuda::templated;

inline constexpr TargetRange hopper{Backend::cuda, 90, 90};
inline constexpr TargetRange every_gpu{Backend::cuda, oldest_architecture};

/// Up to this many 16-bit rows, Hopper multiplies them by a float8 weight in one launch.
inline constexpr std::int64_t most_unquantized_rows = 16;

/// The blocks of a cluster: side by side along m or n, or each with a share of k.
struct Cluster {
  int m = 1;
  int n = 1;
  int k = 1;

  [[nodiscard]] int blocks() const { return m * n * k; }
};

// ---- What a kernel takes ------------------------------------------------------------------------

/// The dtypes that a tensor-core kernel needs of its inputs.
std::vector<OperandNeed> tensor_core_needs(const Op& op);
KernelMetadata tiled_metadata(const Op& op, std::string name, TargetRange targets,
                              const TileConfig& config);

/// Whether the rows are contiguous, run forward, start on 16 bytes and are a multiple of 8 long.
bool has_vector_rows(const Problem& problem, const Matrix& matrix, std::int64_t width);
bool has_packed_results(const Problem& problem, const Product& product);

/// The signed distances, in elements, to the scales of an input's last row and of its last column.
std::array<std::int64_t, 2> spans_of(const Matrix& scales, const Input& input, std::int64_t rows,
                                     std::int64_t k);

/// Whether copies of `alignment` bytes can fill tiles of `tile_rows` from an input of `rows`.
Status accepts_input(const Problem& problem, const Product& product, const Input& input,
                     std::int64_t rows, int tile_rows, int alignment = 16);
/// Whether a 4-bit weight's codes lie as pack_int4 leaves them, with halves of whole slabs.
Status accepts_packed(const Problem& problem, const Product& product);
/// Whether float8 scales, if there are any, are those of whole blocks along k, at 32-bit offsets.
Status accepts_scales(const Problem& problem, const Product& product);
/// Checks both inputs and their scales as above, and that the sizes fit in 32 bits.
Status accepts_tiled(const Problem& problem, const Product& product, const TileConfig& config,
                     int split = 1, int alignment = 16);

// ---- Its source ---------------------------------------------------------------------------------

/// Whether TMA can bring the scales of a tile's rows as one run of floats. A single row has no
/// layout, so a kernel whose source depends on this lists it among its assumptions.
bool has_row_scales(const Input& a);

/// Specialises `config` for the product. k-major tiles load in `a_boxes` and `b_boxes` TMA boxes.
TileConfig specialized(TileConfig config, const Product& product, int a_boxes = 1, int b_boxes = 1);
/// The same, for the persistent kernel.
TileConfig for_persistent(TileConfig config, const Product& product);

/// These give device source text: the config, the main loop's decoder, the general kernel's reader.
std::string to_source(const TileConfig& config);
std::string decoder_source(const Problem& problem, const Product& product,
                           const TileConfig& config);
/// The PackedFormat of a 4-bit weight.
std::string format_source(const Problem& problem, const Product& product);
std::string reader_source(const Input& input);
/// The element type of a packed input's zeros.
std::string zeros_source(const Input& input);
std::string_view decoder_header(const Product& product);
/// Defines the epilogue as the type `name`.
std::string epilogue_source(const Problem& problem, const Product& product, std::string_view name);

/// A module with no entry yet, which sees the names of tile/product/ and of `headers`.
KernelSource module_of(std::initializer_list<std::string_view> headers);
/// The source of a kernel with one launch. It adds `family` and the dtypes to the entry's name, and
/// the view count to its parameter type. The entry may use T (a's element) and E (the epilogue).
KernelSource instantiate(const Problem& problem, const Product& product, std::string_view family,
                         std::initializer_list<std::string_view> headers, cuda::Entry entry,
                         std::int64_t fixed_k = 0);

// ---- Its launch ---------------------------------------------------------------------------------

/// Appends a launch. The nth launch runs the module's nth entry.
Launch& add_launch(LaunchList& launches, std::int64_t blocks, std::int64_t threads,
                   int shared_bytes = 0);

template <class T>
void bind(Launch& launch, T*& pointer, const Matrix& matrix) {
  const std::int64_t bytes = matrix.offset * size_of(matrix.dtype);
  matrix.in_workspace ? launch.bind_workspace(pointer, bytes)
                      : launch.bind_pointer(pointer, matrix.slot, bytes);
}
void bind(Launch& launch, MatrixView& view, const Matrix& matrix);
void bind(Launch& launch, View& view, const Matrix& matrix);
/// Does nothing for a dense input.
void bind(Launch& launch, Scales& scales, const Input& input);
void bind(Launch& launch, StridedInput& to, const Input& input);
/// For a product after quantize_a.
Launch& add_quantizing_launch(LaunchList& launches, const Product& product);
void bind(Launch& launch, QuantizedRows& rows, const Product& product);
void bind_epilogue(Launch& launch, View* views, const Product& product);
template <int view_count>
void bind_general(Launch& launch, GeneralParameters<view_count>& p, const Product& product) {
  p.m = product.m;
  p.n = product.n;
  p.k = product.k;
  bind(launch, p.a, product.a);
  bind(launch, p.b, product.b);
  bind_epilogue(launch, p.views, product);
}
/// Binds a tensor map with boxes of `box_lines` lines. With `row_major`, rows are contiguous.
void bind_map(Launch& launch, tile::TensorMap& map, const Product& product, const Matrix& matrix,
              std::int64_t rows, std::int64_t columns, int box_lines, bool row_major = true);
/// Also sets the launch's cluster. Without `maps_a`, the kernel loads a by its own means.
void bind_loop(Launch& launch, LoopInputs& in, const Product& product, const TileConfig& config,
               const Cluster& cluster, bool maps_a = true);

TileGrid tile_grid(const Product& product, const TileConfig& config, const Cluster& cluster = {});

/// The streaming kernel and the persistent one, for a weight of any format.
KernelSource stream_source(const Problem& problem, const Product& product, const TileConfig& config,
                           std::string_view family, std::string_view name);
void describe_stream(const Product& product, const TileConfig& config, int split,
                     LaunchList& launches);
/// The tiles of a packed weight's last round that two clusters share, if `resident` run at once.
constexpr std::int64_t halved_tiles(std::int64_t tiles, std::int64_t resident) {
  return 2 * (tiles % resident) <= resident ? tiles % resident : 0;
}
KernelSource persistent_source(const Problem& problem, const Product& product,
                               const TileConfig& config, std::string_view family);
void describe_persistent(const Problem& problem, const Product& product, const TileConfig& config,
                         const Cluster& cluster, const Target& target, LaunchList& launches);

// ---- Its time on Hopper, so that selection needs no tuning --------------------------------------

double streaming_microseconds(const Product& product, const TileConfig& config,
                              const Cluster& cluster, const Target& target);
double persistent_microseconds(const Product& product, const TileConfig& config,
                               const Cluster& cluster, const Target& target);
/// How many clusters of this many blocks run at once, with one block on an SM.
std::int64_t resident_clusters(const Target& target, int blocks);

}  // namespace opkiln::matmul
