// Writes the C++ that follows from the .op files: for each family its typed arguments and the
// declarations of its hooks, and for the library its formulas and the list of families.
//
//   opkiln_declare OUTPUT_FOLDER ops/FAMILY/NAME.op...
#include <fmt/core.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <sstream>

#include "declare/declaration.hpp"
#include "formula/fields.hpp"

namespace {

using namespace opkiln;
namespace fs = std::filesystem;

constexpr std::string_view banner = "// Generated from the .op files.\n";

/// By role: the declaration of a hook, with {} for its name.
const std::map<std::string, std::string>& hook_forms() {
  static const std::map<std::string, std::string> forms{
      {"refine", "void {}(Inference&)"},
      {"cost", "Cost {}(const Problem&)"},
      {"tolerance", "Tolerance {}(const Problem&)"},
      {"tuning_class", "std::string {}(const Problem&)"},
      {"also_accepts",
       "bool {}(const Problem&, const Call&, std::size_t, std::int64_t, std::int64_t, double)"},
      {"example", "void {}(const Workload&, Call&)"},
      {"make_valid", "void {}(const Call&, std::uint64_t)"},
      {"reference",
       "void {}(const Problem&, const Call&, std::int64_t, std::span<const std::int64_t>, "
       "ExactValues&)"},
      {"kernels", "void {}(const Op&, const Target&, KernelList&)"},
      {"cpu", "void {}(const Arguments&, std::int64_t, std::int64_t)"},
      {"constants", "Constants {}(const Problem&, const Target&)"}};
  return forms;
}

std::string read(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

/// An unchanged file keeps its time, so that nothing is compiled again.
void write(const fs::path& path, const std::string& text) {
  if (read(path) == text) return;
  fs::create_directories(path.parent_path());
  if (!(std::ofstream(path) << text << std::flush)) {
    throw std::runtime_error("cannot write " + path.string());
  }
}

/// The member's type in a CallView, and the function of CallReader that reads it.
std::pair<std::string, std::string> reading_of(const Member& member) {
  const auto setting = [](const std::string& type) {
    return std::pair(type, "setting<" + type + ">");
  };
  if (member.is_axis) return {"std::int64_t", "axis"};
  switch (member.kind) {
    case ParameterKind::number:
    case ParameterKind::tensor_or_number:
      return {"NumberArgument", "number"};
    case ParameterKind::integer:
      return setting("std::int64_t");
    case ParameterKind::flag:
      return setting("bool");
    case ParameterKind::text:
      return setting("std::string_view");
    case ParameterKind::dtype:
      return setting("DType");
    case ParameterKind::integers:
      return setting("Integers");
    default:
      return {"TensorArgument", "tensor"};
  }
}

std::string call_view(std::span<const Member> members) {
  std::string fields;
  std::string readings;
  for (std::size_t place = 0; place < members.size(); ++place) {
    const Member& member = members[place];
    const auto add = [&](const std::string& type, const std::string& name, const std::string& how) {
      fields += fmt::format("  {} {};\n", type, name);
      readings += fmt::format("\n      {} {}(read.{}({{{}, \"{}\"}}))",
                              readings.empty() ? ':' : ',', name, how, place, member.name);
    };
    if (member.kind != ParameterKind::operands) {
      add(reading_of(member).first, member.name, reading_of(member).second);
    }
    if (member.has_presence()) add("bool", "has_" + member.name, "has");
  }
  return fmt::format(
      "struct CallView {{\n  explicit CallView(const CallReader& read){} {{}}\n\n{}}};\n", readings,
      fields);
}

struct Library {
  std::string formulas = "#include \"tile/formula/team.cuh\"\n";
  std::string includes;
  std::string families;
};

/// Compiles a formula for the host, and returns the entry that names it.
std::string add_formula(const std::string& family, const fs::path& file, std::size_t ordinal,
                        Library& library) {
  // Its includes go first, as it stands in a namespace itself.
  std::istringstream lines(read(file));
  library.formulas += fmt::format("#include \"ops/{}/arguments.hpp\"\n", family);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("#include \"")) library.formulas += line + '\n';
  }
  const std::string scope = fmt::format("opkiln::{}::formula{}", family, ordinal);
  const std::string parameters = "const void* p, long long b, long long e, long long c, void* s";
  library.formulas += fmt::format(
      "namespace {0} {{\nusing namespace tile;\n#include \"{1}\"\n"
      "#include \"tile/formula/entry.cuh\"\n"
      "void in_float32({2}) {{ run_tasks<float>(p, b, e, c, s); }}\n"
      "void in_float64({2}) {{ run_tasks<double>(p, b, e, c, s); }}\n}}\n",
      scope, file.string(), parameters);
  library.includes += fmt::format(
      "namespace {0} {{\nvoid in_float32({1});\nvoid in_float64({1});\n}}\n", scope, parameters);
  return fmt::format("{{.name = \"{0}\", .formula = {{{1}::in_float32, {1}::in_float64}}}},\n",
                     file.filename().string(), scope);
}

void add_family(const fs::path& file, const fs::path& output, Library& library) {
  const std::string family = file.parent_path().filename();
  const std::vector<declare::Declaration> ops =
      declare::parse_declarations(read(file), file.string());
  if (ops.empty()) throw std::runtime_error(file.string() + " declares no op");
  std::map<std::string, std::string> roles;
  std::set<std::string> formulas;
  for (const declare::Declaration& op : ops) {
    for (const declare::HookUse& use : op.hooks) roles[use.function] = use.role;
    for (const auto& kernel : op.kernels) roles[kernel.hooked.function] = "constants";
    formulas.insert(op.formula.source.name);
  }
  roles.erase("");
  formulas.erase("");

  std::string declarations;
  std::string entries;
  for (const auto& [function, role] : roles) {
    if (!hook_forms().contains(role)) {
      throw std::runtime_error(fmt::format("{}: there is no kind of hook {}", file.string(), role));
    }
    // Another family's hook is declared by that family's header.
    const bool is_own = function.find("::") == std::string::npos;
    if (is_own) declarations += fmt::format(fmt::runtime(hook_forms().at(role)), function) + ";\n";
    const std::string full = is_own ? family + "::" + function : function;
    const std::string over_tasks = fmt::format(
        "[](const void* p, long long begin, long long end, long long, void*) {{ "
        "{}(*static_cast<const {}::Arguments*>(p), begin, end); }}",
        full, family);
    entries += fmt::format("{{.name = \"{}\", .{} = {}}},\n", function, role,
                           role == "cpu" ? over_tasks : full);
  }
  std::size_t ordinal = 0;
  for (const std::string& name : formulas) {
    entries += add_formula(family, file.parent_path() / name, ordinal++, library);
  }

  const fs::path folder = output / file.parent_path();
  write(folder / "arguments.hpp",
        fmt::format("{}#pragma once\n\n#include \"tile/formula/arguments.cuh\"\n\n"
                    "namespace opkiln::{} {{\n\n{}\n}}\n",
                    banner, family, formula::arguments_struct(ops.front().members)));
  write(folder / "declared.hpp",
        fmt::format(
            "{0}#pragma once\n\n#include \"declare/call_view.hpp\"\n"
            "#include \"ops/{1}/arguments.hpp\"\n\nnamespace opkiln::{1} {{\n\n{2}\n{3}\n}}\n",
            banner, family, call_view(ops.front().members), declarations));
  library.includes += fmt::format("#include \"ops/{}/declared.hpp\"\n", family);
  library.families +=
      fmt::format("add_family(registry, \"{}\", {{\n{}}});\n", file.string(), entries);
}

}  // namespace

int main(int count, char** words) try {
  const fs::path output = words[1];
  Library library;
  for (const char* file : std::span(words + 2, words + count)) add_family(file, output, library);
  write(output / "formulas.cpp", std::string(banner) + library.formulas);
  write(output / "families.cpp",
        fmt::format("{}#include \"builtin/family.hpp\"\n{}\n"
                    "void opkiln::builtin::add_families(Registry& registry) {{\n{}}}\n",
                    banner, library.includes, library.families));
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
