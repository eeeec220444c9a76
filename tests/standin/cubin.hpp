#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>

namespace standin {

struct Cubin {
  int architecture = 0;
  std::map<std::string, std::size_t> parameter_sizes;  ///< By function.
};

/// Nothing if the image is not a GPU's ELF file.
std::optional<Cubin> read_cubin(const void* image);

}  // namespace standin
