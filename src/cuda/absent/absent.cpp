// The CUDA back end of a build without NVIDIA's headers: no GPUs, and a reason.
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "cuda/compiler.hpp"
#include "cuda/gpu.hpp"

namespace opkiln::cuda {
namespace {

Finding absent(const char* subject) {
  return {subject, false, "this build of opkiln has no CUDA back end",
          "Install it with `pip install`, or build again with CUDA_HOME set to a CUDA toolkit."};
}

[[noreturn]] void refuse() {
  fail(ErrorCode::unavailable, "CUDA is unavailable: {}. {}", driver_finding().state,
       driver_finding().cure);
}

}  // namespace

const Finding& driver_finding() {
  return made_once([] { return absent("driver"); });
}

const Finding& compiler_finding() {
  return made_once([] { return absent("nvrtc"); });
}

int driver_version() { return 0; }
int device_count() { return 0; }
std::string compiler_name() { return ""; }

// NOLINTBEGIN(readability-named-parameter)
Compiled compile_cubin(const Recipe&) { refuse(); }
int current_device() { refuse(); }
std::string device_name(int) { refuse(); }
Target device_target(int) { refuse(); }
std::shared_ptr<std::byte> allocate(int, std::size_t) { refuse(); }
void copy(int, void*, const void*, std::size_t, StreamHandle) { refuse(); }
void fill(int, void*, std::byte, std::size_t, StreamHandle) { refuse(); }
void synchronize(int, StreamHandle) { refuse(); }
void synchronize_streams(int) { refuse(); }
bool is_capturing(int, StreamHandle) { refuse(); }
std::shared_ptr<void> create_stream(int) { refuse(); }
double time(int, StreamHandle, const std::function<void()>&) { refuse(); }
std::shared_ptr<void> capture(int, StreamHandle, const std::function<void()>&) { refuse(); }
void launch_graph(int, void*, StreamHandle) { refuse(); }
const Module& load_module(int, const Artifact&) { refuse(); }
void check_launch(const Module&, const Launch&, const Target&) { refuse(); }
void perform(const Module&, const Launch&, const Bindings&, bool, StreamHandle) { refuse(); }
// NOLINTEND(readability-named-parameter)

}  // namespace opkiln::cuda
