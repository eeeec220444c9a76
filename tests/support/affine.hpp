// A small op for tests to hang their own kernels on: y = x * factor + bias, in float32.
#pragma once

#include <string>

#include "opkiln/registry.hpp"

namespace opkiln::test::affine {

enum Slots : std::uint8_t { x, bias, factor, y = first_result_slot };
enum Axes : std::uint8_t { rows, n };

Op declaration(std::string name = "affine");
/// Adds it to the runtime's registry under a new name, so that no two tests share kernels.
const Op& add();

/// Row-major [row_count, width].
Call fake_call(const Op& op, std::int64_t row_count, std::int64_t width = 8);

/// Adds a provider of one kernel, made from its metadata and `settings`.
template <class KernelType, class... Settings>
void provide(const Op& op, KernelMetadata metadata, Settings... settings) {
  metadata.op = op.name;
  registry().add_provider(op.name, [=](const Op&, const Target& target, KernelList& kernels) {
    if (target.backend != metadata.targets.backend) return;
    kernels.push_back(std::make_unique<KernelType>(metadata, settings...));
  });
}

}  // namespace opkiln::test::affine
