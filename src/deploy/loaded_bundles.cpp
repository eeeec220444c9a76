#include "deploy/loaded_bundles.hpp"

#include <algorithm>
#include <atomic>
#include <set>

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "core/text.hpp"
#include "cuda/artifact_cache.hpp"
#include "cuda/gpu.hpp"
#include "deploy/tuning_store.hpp"
#include "opkiln/bundle.hpp"

namespace opkiln {
namespace {

struct Summary {
  std::string path;
  std::string release;
  std::vector<std::string> targets;
  std::size_t kernel_count;
};

struct Loaded {
  Mutex mutex;
  std::vector<Summary> bundles;
  std::set<std::string> recipes;
  std::atomic<std::uint64_t> revision = 0;

  Mutex environment_mutex;
  bool has_read_environment = false;
};

Loaded& loaded() {
  return made_once([] { return Loaded(); });
}

std::vector<Summary> summaries() {
  const std::scoped_lock lock(loaded().mutex);
  return loaded().bundles;
}

/// With no GPU at all, a bundle is harmless: the same program may run on the CPU.
void require_a_gpu_fits(const std::string& path, const Bundle& bundle) {
  std::string found;
  for (int index = cuda::device_count(); index-- > 0;) {
    found = to_string(cuda::device_target(index));
    if (std::ranges::count(bundle.targets, found) > 0) return;
  }
  if (found.empty()) return;
  fail(ErrorCode::unavailable,
       "{0} is a bundle for another GPU: it holds code for {1}, and cuda:0 ({2}) is {3}. Rebuild "
       "it with `opkiln bundle --upgrade {0} --target {3}`",
       path, join(bundle.targets), cuda::device_name(0), found);
}

}  // namespace

void load_bundle(const std::string& path) {
  Bundle bundle = Bundle::load(path);
  require_a_gpu_fits(path, bundle);
  adopt_tuning_results(bundle.tuning);
  // Outside the lock, since adopting an artifact waits for a compile of it.
  std::set<std::string> recipes;
  for (BundledKernel& held : bundle.kernels) {
    recipes.insert(held.artifact.recipe);
    cuda::adopt_artifact(std::move(held.artifact));
  }
  Loaded& all = loaded();
  const std::scoped_lock lock(all.mutex);
  all.recipes.merge(recipes);
  std::erase_if(all.bundles, [&](const Summary& earlier) { return earlier.path == path; });
  all.bundles.push_back({path, bundle.release, bundle.targets, bundle.kernels.size()});
  ++all.revision;
  log_line("loaded {} kernels from {}", bundle.kernels.size(), path);
}

void load_environment_bundle() {
  const std::scoped_lock lock(loaded().environment_mutex);
  if (loaded().has_read_environment) return;
  try {
    if (const std::string path(environment("OPKILN_BUNDLE")); !path.empty()) load_bundle(path);
  } catch (const Error& error) {
    fail(error.code(), "OPKILN_BUNDLE: {}", error.what());
  }
  loaded().has_read_environment = true;
}

bool is_bundled(const Kernel& kernel, const Problem& problem, const Target& target) {
  const auto* on_gpu = dynamic_cast<const CudaKernel*>(&kernel);
  if (on_gpu == nullptr) return false;
  const KernelSource source = on_gpu->source(problem, target);
  const cuda::Recipe recipe(source, target);
  const std::scoped_lock lock(loaded().mutex);
  return loaded().recipes.contains(recipe.hash);
}

std::string explain_miss(const RecordedCall& call, const Target& target) {
  std::string text;
  for (const Summary& bundle : summaries()) {
    if (std::ranges::count(bundle.targets, to_string(target)) == 0) {
      text += fmt::format("{} is for {}, not {}. ", bundle.path, join(bundle.targets),
                          to_string(target));
    } else if (bundle.release != version()) {
      text += fmt::format(
          "{0} is from opkiln {1}, and this is {2}: run `opkiln bundle --upgrade {0}`. ",
          bundle.path, bundle.release, version());
    }
  }
  return fmt::format("{}Add this line to the calls, and run `opkiln bundle` on them:\n{}", text,
                     to_line(call));
}

bool has_bundles() { return bundles_revision() > 0; }
std::uint64_t bundles_revision() { return loaded().revision; }

std::vector<Finding> bundle_findings() {
  std::vector<Finding> findings;
  try {
    load_environment_bundle();
  } catch (const Error& error) {
    findings.push_back({"bundle", false, error.what(), "Mend the bundle, or unset OPKILN_BUNDLE."});
  }
  for (const Summary& bundle : summaries()) {
    const bool is_current = bundle.release == version();
    findings.push_back(
        {"bundle", is_current,
         fmt::format("{}, {} kernels for {}, from opkiln {}", bundle.path, bundle.kernel_count,
                     join(bundle.targets), bundle.release),
         is_current ? "" : fmt::format("Run `opkiln bundle --upgrade {}`.", bundle.path)});
  }
  return findings;
}

}  // namespace opkiln
