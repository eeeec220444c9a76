// The kernel of a call that needs no chunks.
#include "ops/linear_attention/cuda/steps.cuh"

TILE_DEVICE void kernel(const Arguments& p, Predecessor& predecessor) {
  steps::run(p, predecessor, [](int, const Sequence&) {});
}
