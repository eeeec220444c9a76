#include "cuda/block_shape.hpp"

#include <algorithm>
#include <charconv>
#include <string_view>

#include "core/fail.hpp"

namespace opkiln::cuda {
namespace {

/// Takes a template argument such as "Li384E" off the front.
template <class Integer>
bool take_argument(std::string_view& name, Integer& value) {
  if (name.size() < 2 || name.front() != 'L') return false;
  const auto [end, error] = std::from_chars(name.data() + 2, name.data() + name.size(), value);
  name.remove_prefix(static_cast<std::size_t>(end - name.data()));
  if (error != std::errc() || !name.starts_with('E')) return false;
  name.remove_prefix(1);
  return true;
}

}  // namespace

std::vector<BlockShape> block_shapes_of(const Artifact& artifact) {
  constexpr std::string_view prefix = "_Z18opkiln_block_shapeI";
  std::vector<BlockShape> shapes;
  for (std::string_view rest = artifact.cubin; rest.find(prefix) != std::string_view::npos;) {
    rest.remove_prefix(rest.find(prefix) + prefix.size());
    BlockShape shape;
    if (!take_argument(rest, shape.threads) || !take_argument(rest, shape.shared_bytes) ||
        !take_argument(rest, shape.entry)) {
      fail(ErrorCode::io, "artifact {} is damaged: its block shape is unreadable", artifact.key);
    }
    if (std::ranges::count(shapes, shape.entry, &BlockShape::entry) == 0) shapes.push_back(shape);
  }
  return shapes;
}

void apply(std::span<const BlockShape> shapes, std::span<Launch> launches) noexcept {
  for (const BlockShape& shape : shapes) {
    for (Launch& launch : launches) {
      if (launch.entry != shape.entry) continue;
      launch.block = {.x = shape.threads};
      launch.shared_bytes = shape.shared_bytes;
    }
  }
}

}  // namespace opkiln::cuda
