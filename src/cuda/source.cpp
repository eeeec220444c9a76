#include "cuda/source.hpp"

#include <algorithm>
#include <optional>

#include "core/digest.hpp"
#include "core/fail.hpp"

namespace opkiln::cuda {
namespace {

/// The name in a line of the form `#include "name"`.
std::optional<std::string_view> included_name(std::string_view line) {
  for (const std::string_view token : {"#", "include", "\""}) {
    line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
    if (!line.starts_with(token)) return std::nullopt;
    line.remove_prefix(token.size());
  }
  return line.substr(0, line.find('"'));
}

std::optional<Header> find_header(const KernelSource& source, std::string_view name) {
  for (const auto& [own_name, text] : source.headers) {
    if (own_name == name) return Header{own_name, text};
  }
  for (const Header& header : embedded_headers()) {
    if (header.name == name) return header;
  }
  return std::nullopt;
}

/// Appends `text` to `program`, if there is one, with each known header in place of its first
/// #include. An unknown one is left for the compiler to report.
void expand(const KernelSource& source, std::string_view text,  // NOLINT(misc-no-recursion)
            std::vector<Header>& seen, std::string* program) {
  while (!text.empty()) {
    // Each plan for a new shape comes here, so it goes straight to the next line with a directive.
    const std::size_t plain = text.rfind('\n', text.find('#')) + 1;
    if (program != nullptr) program->append(text.substr(0, plain));
    text.remove_prefix(plain);
    if (text.empty()) return;
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    const auto name = included_name(line);
    const auto header = name ? find_header(source, *name) : std::nullopt;
    if (!header) {
      if (program != nullptr && line != "#pragma once") program->append(line).push_back('\n');
    } else if (std::ranges::count(seen, header->name, &Header::name) == 0) {
      seen.push_back(*header);
      expand(source, header->text, seen, program);
    }
  }
}

}  // namespace

Recipe::Recipe(const KernelSource& source, const Target& target)
    : source(source),
      target(to_string(target)),
      // Without --fmad=false, whether a multiply and an add fuse would vary from kernel to kernel.
      options{"--gpu-architecture=" + this->target, "--std=c++20", "--fmad=false",
              "--device-as-default-execution-space", "--ptxas-options=-v"} {
  expand(source, source.module, headers, nullptr);
  std::string all;
  const auto add = [&](std::string_view part) {
    all.append(std::to_string(part.size())).append(":").append(part);
  };
  add(source.module);
  for (const std::string& entry : source.entries) add(entry);
  for (const std::string& option : options) add(option);
  for (const Header& header : headers) {
    add(header.name);
    add(header.text);
  }
  hash = digest(all);
}

std::string Recipe::expanded() const {
  std::vector<Header> seen;
  std::string program;
  expand(source, source.module, seen, &program);
  return program;
}

std::string_view device_type(DType dtype) {
  switch (dtype) {
    case DType::bfloat16:
      return "tile::bfloat16";
    case DType::float16:
      return "tile::float16";
    case DType::float32:
      return "float";
    case DType::float8_e4m3fn:
      return "tile::float8_e4m3fn";
    case DType::int32:
      return "tile::i32";
    case DType::int64:
      return "tile::i64";
    case DType::uint8:
      return "tile::u8";
    case DType::boolean:
      return "bool";
    case DType::int8:
      return "tile::i8";
    case DType::int16:
      return "tile::i16";
    case DType::float8_e5m2:
      return "tile::float8_e5m2";
    case DType::float8_e8m0fnu:
      return "tile::float8_e8m0fnu";
  }
  return "void";
}

}  // namespace opkiln::cuda
