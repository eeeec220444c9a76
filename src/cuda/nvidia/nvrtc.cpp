#include <dlfcn.h>
#include <nvrtc.h>

#include <clocale>
#include <filesystem>
#include <memory>

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "core/nvtx.hpp"
#include "cuda/compiler.hpp"
#include "cuda/gpu.hpp"
#include "cuda/nvrtc_search.hpp"
#include "opkiln/internal/interruption.hpp"

namespace opkiln::cuda {
namespace {

#define OPKILN_NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion)                 \
  X(nvrtcGetErrorString)          \
  X(nvrtcCreateProgram)           \
  X(nvrtcDestroyProgram)          \
  X(nvrtcCompileProgram)          \
  X(nvrtcGetProgramLogSize)       \
  X(nvrtcGetProgramLog)           \
  X(nvrtcGetCUBINSize)            \
  X(nvrtcGetCUBIN)

/// 12.0 can miscompile the address of a kernel's parameters, so that the kernel faults.
constexpr int oldest_version = nvrtc_version(12, 1);
/// Older ones miscompile Hopper's kernels: 12.1 overruns a warpgroup's registers, and 12.3 makes a
/// product hang.
constexpr int oldest_for_hopper = nvrtc_version(12, 4);
/// With older ones, some kernels spill or serialise wgmma.
constexpr int full_speed_version = nvrtc_version(12, 8);

struct Nvrtc {
#define OPKILN_DECLARE(name) \
  decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  OPKILN_NVRTC_FUNCTIONS(OPKILN_DECLARE)
#undef OPKILN_DECLARE

  [[nodiscard]] int version() const { return nvrtc_version(major, minor); }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) {
      fail(ErrorCode::compile_failed, "NVRTC failed: {}", nvrtcGetErrorString(result));
    }
  }

  /// Null before 12.8.
  nvrtcResult (*set_flow_callback)(nvrtcProgram, int (*)(void*, void*), void*) = nullptr;
  int major = 0;
  int minor = 0;
  Finding finding;
};

/// Its version is 0 unless the library is NVRTC.
Nvrtc open(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) return {};
  Nvrtc api;
  bool complete = true;
#define OPKILN_RESOLVE(name)                                              \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, #name)); \
  complete = complete && api.name != nullptr;
  OPKILN_NVRTC_FUNCTIONS(OPKILN_RESOLVE)
#undef OPKILN_RESOLVE
  api.set_flow_callback =
      reinterpret_cast<decltype(api.set_flow_callback)>(dlsym(library, "nvrtcSetFlowCallback"));
  const bool answers = complete && api.nvrtcVersion(&api.major, &api.minor) == NVRTC_SUCCESS;
  return answers ? api : Nvrtc();
}

Nvrtc open_newest() {
  Nvrtc newest;
  for (const auto& [path, newest_version] : nvrtc_candidates(driver_version())) {
    if (newest_version <= newest.version()) break;
    if (const Nvrtc other = open(path); other.version() > newest.version()) newest = other;
  }
  const bool cuda12 = driver_version() / 1000 == 12;
  const std::string_view named = environment("OPKILN_NVRTC");
  const std::string cure = fmt::format(
      "Run `pip install --upgrade nvidia-cuda-nvrtc{}` or install the CUDA toolkit, {}",
      cuda12 ? "-cu12" : "",
      named.empty() ? "or set OPKILN_NVRTC to the library's path" : "and unset OPKILN_NVRTC");
  if (newest.version() < oldest_version) {
    std::string state = named.empty()
                            ? fmt::format("libnvrtc.so.{} was not found", cuda12 ? 12 : 13)
                            : fmt::format("OPKILN_NVRTC={} is not NVRTC", named);
    if (newest.version() != 0) {
      state = fmt::format("NVRTC is {}.{}, needs 12.1 or later", newest.major, newest.minor);
    }
    newest.finding = {"nvrtc", false, state, cure + ". Until then only cached GPU kernels run."};
    return newest;
  }
  Dl_info where{};
  dladdr(reinterpret_cast<const void*>(newest.nvrtcVersion), &where);
  // NVRTC asks for its built-ins by bare name, which fails off the loader's path unless they
  // are loaded already.
  const auto builtins = std::filesystem::path(where.dli_fname).parent_path() /
                        fmt::format("libnvrtc-builtins.so.{}.{}", newest.major, newest.minor);
  dlopen(builtins.c_str(), RTLD_LAZY | RTLD_LOCAL);
  newest.finding = {"nvrtc", true,
                    fmt::format("{}.{}, {}", newest.major, newest.minor, where.dli_fname)};
  if (newest.version() < oldest_for_hopper) {
    newest.finding.cure = "Hopper needs NVRTC 12.4, and full speed needs 12.8. " + cure + ".";
  } else if (newest.version() < full_speed_version) {
    newest.finding.cure = "Some kernels are slower with an NVRTC older than 12.8. " + cure + ".";
  }
  return newest;
}

const Nvrtc& nvrtc() {
  return made_once([] { return open_newest(); });
}

struct DestroyProgram {
  void operator()(nvrtcProgram program) const { nvrtc().nvrtcDestroyProgram(&program); }
};
using Program = std::unique_ptr<std::remove_pointer_t<nvrtcProgram>, DestroyProgram>;

std::vector<const char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& string : strings) pointers.push_back(string.c_str());
  return pointers;
}

Program create_program(const Recipe& recipe) {
  std::vector<std::string> names;
  std::vector<std::string> texts;
  for (const Header& header : recipe.headers) {
    names.emplace_back(header.name);
    texts.emplace_back(header.text);
  }
  nvrtcProgram program = nullptr;
  nvrtc().check(nvrtc().nvrtcCreateProgram(&program, recipe.source.module.c_str(), "module.cu",
                                           static_cast<int>(names.size()), c_strings(texts).data(),
                                           c_strings(names).data()));
  return Program(program);
}

}  // namespace

const Finding& compiler_finding() { return nvrtc().finding; }

std::string compiler_name() {
  return nvrtc().finding.ok ? fmt::format("nvrtc-{}.{}", nvrtc().major, nvrtc().minor) : "";
}

Compiled compile_cubin(const Recipe& recipe) {
  const Nvrtc& api = nvrtc();
  if (!api.finding.ok) {
    fail(ErrorCode::unavailable, "cannot compile: {}. {}", api.finding.state, api.finding.cure);
  }
  if (recipe.target.starts_with("sm_90") && api.version() < oldest_for_hopper) {
    fail(ErrorCode::unavailable, "cannot compile for {} with NVRTC {}.{}. {}", recipe.target,
         api.major, api.minor, api.finding.cure);
  }
  const std::vector<std::string>& entries = recipe.source.entries;
  const nvtx::Range compiling(
      nvtx::range_name({"compile", entries.empty() ? recipe.hash : entries.back()}));
  const Program program = create_program(recipe);
  std::vector<const char*> options = c_strings(recipe.options);
  // Leaves out declarations for textures and device-side launches, which take time to parse.
  if (api.version() >= nvrtc_version(12, 4)) options.push_back("--minimal");
  // A hit in NVRTC's own cache would come without the resource report.
  if (api.version() >= nvrtc_version(12, 9)) options.push_back("--no-cache");
  // The launches of a tile kernel compile side by side. That changes the schedule a little, so the
  // kernels that are tuned by hand stay as they are.
  const bool has_launches =
      entries.size() > 1 && recipe.source.module.find("tile/entry.cuh") != std::string::npos;
  if (has_launches && api.version() >= nvrtc_version(13, 0)) options.push_back("--split-compile=4");
  Interruption* const interruption = Interruption::current();
  if (interruption != nullptr && api.set_flow_callback != nullptr) {
    const auto cancels = [](void* asked, void* /*reserved*/) {
      return static_cast<Interruption*>(asked)->has_happened() ? 1 : 0;
    };
    api.check(api.set_flow_callback(program.get(), cancels, interruption));
  }
  // Before 12.6, NVRTC leaves the thread in the C locale, where Python reads files as ASCII.
  const locale_t locale = uselocale(nullptr);
  const nvrtcResult result =
      api.nvrtcCompileProgram(program.get(), static_cast<int>(options.size()), options.data());
  uselocale(locale);
  if (interruption != nullptr && interruption->has_happened()) Interruption::poll();

  Compiled compiled;
  std::size_t size = 0;
  api.check(api.nvrtcGetProgramLogSize(program.get(), &size));
  compiled.log.resize(size);
  api.check(api.nvrtcGetProgramLog(program.get(), compiled.log.data()));
  std::erase(compiled.log, '\0');
  if (result != NVRTC_SUCCESS) {
    fail(ErrorCode::compile_failed, "NVRTC {}.{} could not compile for {} ({}):\n{}", api.major,
         api.minor, recipe.target, api.nvrtcGetErrorString(result), compiled.log);
  }
  api.check(api.nvrtcGetCUBINSize(program.get(), &size));
  compiled.cubin.resize(size);
  api.check(api.nvrtcGetCUBIN(program.get(), compiled.cubin.data()));
  return compiled;
}

}  // namespace opkiln::cuda
