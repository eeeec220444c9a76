#include "cubin.hpp"

#include <elf.h>

#include <cstdint>
#include <cstring>
#include <string_view>

namespace standin {
namespace {

template <class T>
T read(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

// A function's .nv.info section is a list of records: a format, an attribute and 16 bits, which
// are the value or, in one format, the length of a value that follows.
std::size_t parameter_size(std::string_view records) {
  constexpr char sized_format = 4;
  constexpr char parameter_attribute = 0x17;
  while (records.size() >= 4) {
    const auto value = read<std::uint16_t>(&records[2]);
    // A parameter's size is the top 14 bits of its record. The library's functions take only one.
    if (records[1] == parameter_attribute) return read<std::uint32_t>(&records[12]) >> 18U;
    records.remove_prefix(4 + (records[0] == sized_format ? value : 0));
  }
  return 0;
}

}  // namespace

std::optional<Cubin> read_cubin(const void* image) {
  const auto* bytes = static_cast<const char*>(image);
  if (std::strncmp(bytes, ELFMAG, SELFMAG) != 0) return std::nullopt;
  const auto header = read<Elf64_Ehdr>(bytes);
  if (header.e_machine != EM_CUDA) return std::nullopt;

  Cubin cubin;
  const int architecture_shift = header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
  cubin.architecture = static_cast<int>((header.e_flags >> architecture_shift) & 0xff);
  const auto section = [&](std::size_t index) {
    return read<Elf64_Shdr>(bytes + header.e_shoff + (index * header.e_shentsize));
  };
  const char* names = bytes + section(header.e_shstrndx).sh_offset;
  constexpr std::string_view prefix = ".nv.info.";
  for (std::size_t index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr info = section(index);
    const std::string_view name = names + info.sh_name;
    if (!name.starts_with(prefix)) continue;
    cubin.parameter_sizes.emplace(name.substr(prefix.size()),
                                  parameter_size({bytes + info.sh_offset, info.sh_size}));
  }
  return cubin;
}

}  // namespace standin
