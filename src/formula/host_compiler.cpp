// A user's formula becomes a shared library, which is loaded and then removed from the disk.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "cuda/source.hpp"
#include "formula/fields.hpp"
#include "formula/formula.hpp"
#include "storage/stdio_file.hpp"

namespace opkiln::formula {
namespace {

/// Only this user can enter it, so no other can swap the library before it is loaded.
class PrivateFolder {
 public:
  PrivateFolder() : path_(environment("TMPDIR").empty() ? "/tmp" : environment("TMPDIR")) {
    path_ += "/opkiln-XXXXXX";
    if (mkdtemp(path_.data()) == nullptr) {
      fail(ErrorCode::io, "cannot make the folder {}: {}", path_, last_error());
    }
  }
  PrivateFolder(const PrivateFolder&) = delete;
  PrivateFolder& operator=(const PrivateFolder&) = delete;
  ~PrivateFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string operator/(std::string_view name) const { return fmt::format("{}/{}", path_, name); }

 private:
  std::string path_;
};

/// Runs a program to its end, with all that it prints going to `log`.
void run_compiler(std::vector<std::string> words, const std::string& log) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  errno = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  const std::string cause = errno != 0 ? last_error() : "";
  posix_spawn_file_actions_destroy(&actions);
  if (!cause.empty()) {
    fail(ErrorCode::unavailable,
         "a formula needs a C++20 compiler to run on the CPU, but {} cannot be started: {}. "
         "Install one, or name it in OPKILN_CXX",
         words[0], cause);
  }
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
}

HostCode compile(const std::string& body, const SourceFile& formula) {
  const KernelSource source{
      .module = fmt::format(R"(#include "tile/formula/team.cuh"
using namespace tile;
{}using Run = decltype(&run_tasks<float>);
extern "C" [[gnu::visibility("default")]] const Run opkiln_code[] = {{run_tasks<float>, run_tasks<double>}};
)",
                            body),
      .headers = {{formula.name, fmt::format("#line 1 \"{}\"\n{}", formula.name, formula.text)}}};
  const PrivateFolder folder;
  const std::string input = folder / "formula.cpp";
  const std::string library = folder / "formula.so";
  if (!(std::ofstream(input) << cuda::Recipe(source, Target::cpu()).expanded() << std::flush)) {
    fail(ErrorCode::io, "cannot write {}: {}", input, last_error());
  }
  const std::string_view named = environment("OPKILN_CXX");
  run_compiler(
      {std::string(named.empty() ? "c++" : named), "-std=c++20", "-O2", "-w", "-ffp-contract=off",
       "-fvisibility=hidden", "-fPIC", "-shared", input, "-o", library},
      folder / "log");
  if (access(library.c_str(), F_OK) != 0) {
    std::ostringstream log;
    log << std::ifstream(folder / "log").rdbuf();
    fail(ErrorCode::compile_failed, "the formula does not compile for the CPU:\n{:.4000}",
         log.str());
  }
  // Never unloaded, since a plan may outlive its op's name.
  void* const loaded = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* const code = loaded != nullptr ? dlsym(loaded, "opkiln_code") : nullptr;
  if (code == nullptr) fail(ErrorCode::unavailable, "cannot load the formula: {}", dlerror());
  return *static_cast<const HostCode*>(code);
}

}  // namespace

Code compiled_on_demand(const declare::Declaration& declared) {
  struct Compiled {
    Mutex mutex;
    std::atomic<bool> is_ready = false;
    HostCode code;
  };
  return {[compiled = std::make_shared<Compiled>(),
           body = arguments_struct(declared.members) + formula_source(declared),
           formula = declared.formula.source](bool may_compile) {
    if (!compiled->is_ready) {
      const std::scoped_lock lock(compiled->mutex);
      if (!compiled->is_ready && !may_compile) {
        fail(ErrorCode::unavailable,
             "its formula is not compiled, and compiling is off (OPKILN_JIT=0 or jit=false)");
      }
      if (!compiled->is_ready) compiled->code = compile(body, formula);
      compiled->is_ready = true;
    }
    return compiled->code;
  }};
}

}  // namespace opkiln::formula
