#include "cuda/entry_name.hpp"

#include <fmt/core.h>

#include <optional>

namespace opkiln::cuda {
namespace {

std::string_view short_name(DType dtype) {
  switch (dtype) {
    case DType::bfloat16:
      return "bf16";
    case DType::float16:
      return "f16";
    case DType::float32:
      return "f32";
    case DType::float8_e4m3fn:
      return "e4m3";
    case DType::float8_e5m2:
      return "e5m2";
    case DType::float8_e8m0fnu:
      return "e8m0";
    default:
      return to_string(dtype);
  }
}

}  // namespace

std::string entry_name(std::string_view op, std::string_view kernel,
                       std::initializer_list<DType> dtypes,
                       std::initializer_list<std::pair<std::string_view, std::int64_t>> sizes) {
  constexpr std::string_view backend_prefix = "cuda_";
  if (kernel.starts_with(backend_prefix)) kernel.remove_prefix(backend_prefix.size());
  std::string name = fmt::format("opkiln_{}_{}", op, kernel);
  std::optional<DType> previous;
  for (const DType dtype : dtypes) {
    if (std::exchange(previous, dtype) != dtype) name += fmt::format("_{}", short_name(dtype));
  }
  for (const auto& [label, size] : sizes) {
    if (size != 0) name += fmt::format("_{}{}", label, size);
  }
  return name;
}

}  // namespace opkiln::cuda
