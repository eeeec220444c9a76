#include "cuda/instantiate.hpp"

#include <fmt/core.h>

namespace opkiln::cuda {

KernelSource instantiate(std::string_view header, std::initializer_list<Entry> entries,
                         std::string_view preamble) {
  const std::string_view in_ops = header.substr(header.find('/') + 1);
  KernelSource source{fmt::format("#include \"{}\"\nusing namespace opkiln::{};\n{}", header,
                                  in_ops.substr(0, in_ops.find('/')), preamble)};
  for (const Entry& entry : entries) add_entry(source, entry);
  return source;
}

void add_entry(KernelSource& source, const Entry& entry) {
  source.entries.push_back(entry.name);
  source.module += fmt::format(
      "extern \"C\" __global__ void __launch_bounds__({}{})\n"
      "{}(const __grid_constant__ {} p) {{ {}(p); }}\n",
      entry.threads, entry.resident_blocks > 0 ? fmt::format(", {}", entry.resident_blocks) : "",
      entry.name, entry.parameters, entry.function);
}

}  // namespace opkiln::cuda
