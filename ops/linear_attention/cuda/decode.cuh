// The kernel of a call that needs no chunks.
#include "ops/linear_attention/cuda/steps.cuh"

TILE_DEVICE void kernel(const Arguments& p, Predecessor& predecessor) {
  const steps::Task task;
  const Sequence sequence = steps::start(p, task, predecessor);
  if (sequence.is_live()) steps::take_tokens(p, task, sequence);
}
