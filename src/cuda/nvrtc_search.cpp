#include "cuda/nvrtc_search.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <limits>

#include "core/environment.hpp"
#include "core/fork.hpp"
#include "opkiln/doctor.hpp"
#include "storage/cache_folder.hpp"

namespace opkiln {
namespace {

struct AddedFolders {
  Mutex mutex;
  std::vector<std::string> folders;
};

AddedFolders& added_folders() {
  return made_once([] { return AddedFolders(); });
}

std::vector<std::string> search_folders() {
  const std::scoped_lock lock(added_folders().mutex);
  std::vector<std::string> folders = added_folders().folders;
  // In a wheel this library is site-packages/opkiln/lib/libopkiln.so, beside NVIDIA's wheels.
  if (Dl_info self{}; dladdr(reinterpret_cast<const void*>(&add_nvrtc_folder), &self) != 0) {
    const auto site = std::filesystem::path(self.dli_fname).parent_path() / "../../nvidia";
    folders.push_back((site / "cu13/lib").lexically_normal().string());
    folders.push_back((site / "cuda_nvrtc/lib").lexically_normal().string());
  }
  for (const std::string_view root :
       {environment("CUDA_HOME"), environment("CUDA_PATH"), environment("CONDA_PREFIX"),
        std::string_view("/usr/local/cuda"), std::string_view("/opt/cuda")}) {
    if (root.empty()) continue;
    for (const char* lib : {"lib64", "lib"}) folders.push_back(fmt::format("{}/{}", root, lib));
  }
  return folders;
}

constexpr int any_minor = 99;

/// NVRTC's own name has only the major version, but its built-ins lie beside it and have both.
/// Loading each copy to ask would slow the first call.
int minor_version_in(const std::string& folder, int major) {
  const std::string start = fmt::format("libnvrtc-builtins.so.{}.", major);
  int newest = -1;
  for (const std::string& name : names_in(folder)) {
    int minor = -1;
    if (name.starts_with(start)) std::from_chars(&name[start.size()], &name[name.size()], minor);
    newest = std::max(newest, minor);
  }
  return newest < 0 ? any_minor : newest;
}

}  // namespace

void add_nvrtc_folder(const std::string& folder) {
  const std::scoped_lock lock(added_folders().mutex);
  added_folders().folders.push_back(folder);
}

std::vector<cuda::NvrtcCandidate> cuda::nvrtc_candidates(int driver_version) {
  if (const auto named = environment("OPKILN_NVRTC"); !named.empty()) {
    return {{std::string(named), std::numeric_limits<int>::max()}};
  }
  std::vector<NvrtcCandidate> candidates;
  const std::vector<std::string> folders = search_folders();
  for (const int major : {13, 12}) {
    if (driver_version >= 12000 && major > driver_version / 1000) continue;
    // The bare name finds a copy that is loaded already, or one on the loader's path.
    const std::string name = fmt::format("libnvrtc.so.{}", major);
    candidates.push_back({name, nvrtc_version(major, any_minor)});
    for (const std::string& folder : folders) {
      const std::string path = fmt::format("{}/{}", folder, name);
      if (access(path.c_str(), F_OK) != 0) continue;
      candidates.push_back({path, nvrtc_version(major, minor_version_in(folder, major))});
    }
  }
  std::ranges::stable_sort(candidates, std::greater(), &NvrtcCandidate::newest_version);
  return candidates;
}

}  // namespace opkiln
