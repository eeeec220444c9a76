#include <fmt/core.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "generate.hpp"
#include "opkiln/registry.hpp"

namespace {

/// Leaves an unchanged file alone, so that what includes it is not rebuilt.
void update_file(const std::filesystem::path& path, const std::string& text) {
  std::ostringstream present;
  present << std::ifstream(path).rdbuf();
  if (present.view() == text) return;
  std::filesystem::create_directories(std::filesystem::absolute(path).parent_path());
  if (!(std::ofstream(path) << text << std::flush)) {
    throw std::runtime_error("cannot write " + path.string());
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: opkiln_generate HEADER STUB PAGE");
  const std::vector<const opkiln::Op*> ops = opkiln::registry().ops();
  update_file(argv[1], opkiln::generate::cpp_header(ops));
  update_file(argv[2], opkiln::generate::python_stub(ops));
  update_file(argv[3], opkiln::generate::reference_page(ops));
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
