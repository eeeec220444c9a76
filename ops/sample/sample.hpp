// What sample's declaration, reference and kernels share.
#pragma once

#include <cstdint>
#include <span>

#include "opkiln/registry.hpp"
#include "ops/sample/draw.cuh"

namespace opkiln::sample {

enum Role : std::uint8_t { logits, seeds, offsets, temperature, top_k, top_p, min_p };
inline constexpr Slot tokens = result_slot(0);

/// The low bits that every value of a floating dtype leaves zero as a float32.
constexpr int zero_bits_of(DType dtype) {
  return dtype == DType::bfloat16 ? 16 : dtype == DType::float16 ? 13 : 0;
}

/// One row's settings. `address_of(slot)` gives a tensor's host memory.
template <class AddressOf>
Settings settings_of(const Call& call, std::int64_t row, const AddressOf& address_of) {
  const auto element = [&](Role role) {
    const Tensor& tensor = call.tensor(role);
    return static_cast<const std::byte*>(address_of(role)) +
           (row * tensor.stride(0) * size_of(tensor.dtype));
  };
  const auto integer = [&](Role role) -> std::int64_t {
    const void* at = element(role);
    return call.tensor(role).dtype == DType::int32 ? *static_cast<const std::int32_t*>(at)
                                                   : *static_cast<const std::int64_t*>(at);
  };
  const auto read = [&](Role role, float& number) {
    if (!call.has(role)) return;
    number = static_cast<float>(load_element(element(role), call.tensor(role).dtype));
  };
  Settings settings{.seed = static_cast<u64>(integer(seeds)),
                    .offset = static_cast<u64>(integer(offsets))};
  if (call.has(top_k)) settings.top_k = integer(top_k);
  read(temperature, settings.temperature);
  read(top_p, settings.top_p);
  read(min_p, settings.min_p);
  return settings;
}

/// The token that exact arithmetic draws for a row.
std::int64_t exact_token(const Call& host, std::int64_t row);
/// Whether float32's rounding could lead to this token instead.
bool is_possible_token(const Call& host, std::int64_t row, std::int64_t token);

void provide_cpu_kernels(const Op& op, const Target& target, KernelList& kernels);
void provide_cuda_kernels(const Op& op, const Target& target, KernelList& kernels);

}  // namespace opkiln::sample
