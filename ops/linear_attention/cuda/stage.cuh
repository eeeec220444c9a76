// The ring of chunks in shared memory. A chunk is loaded by one warp, prepared by another, and then
// applied to the state by the warpgroup that holds it.
#pragma once

#include "ops/linear_attention/cuda/queue.cuh"

constexpr int chunk_tokens = 32;
using Element = q_type;
using Features = SharedTile<Element, chunk_tokens, d>;

template <class... Tensors>
constexpr bool are_mapped = (Tensors::is_mapped && ...);
constexpr bool uses_tma = are_mapped<decltype(Arguments::q), decltype(Arguments::k),
                                     decltype(Arguments::v), decltype(Arguments::y)>;

/// Up to 32 tokens of a job. A snapshot ends one early.
struct Chunk {
  Job job;
  int token;
  int count;     ///< 0 once the queue is empty.
  int snapshot;  ///< The row that receives the state after it, or -1.
};

/// For the warp that prepares a chunk. The padding keeps rows in different banks.
union Scratch {
  alignas(16) float system[chunk_tokens][20];
  alignas(16) Element inverse[chunk_tokens][24];
  struct {
    SharedVector<8> factors[decays_per_feature ? d / 2 : 1];
    SharedVector<8> near[chunk_tokens];
  } decaying;
};

/// Only a decay for each feature makes the keys that read the state differ from those that write.
constexpr bool has_reading_keys = delta && decays_per_feature;

/// With R = v - recall (reading keys · S), or v without the delta rule, the chunk gives
///
///   y = read (q · S) + mixers[:, 32:] · R
///   S = decay S + kᵀ · mixers[:, :32] · R, or + kᵀ · (write R) without the delta rule.
struct Stage {
  TILE_DEVICE Features& reading_keys() { return keys[has_reading_keys]; }
  TILE_DEVICE Features& k() { return keys[0]; }

  Features q;
  Features keys[1 + has_reading_keys];
  SharedTile<Element, chunk_tokens, job_columns> v;  ///< And then y.
  SharedTile<Element, chunk_tokens, 2 * chunk_tokens> mixers;
  SharedVector<chunk_tokens> read;
  SharedVector<chunk_tokens> recall_or_write;
  SharedVector<decays_per_feature ? d : 1> decay;
  Chunk chunk;
  Scratch scratch;
};

struct Shared {
  static constexpr int stages = stages_that_fit<Stage>();
  /// A wide state needs all of a thread's 255 registers, which only eight warps can have.
  static constexpr int preparing_warps = clamp(stages - 1, 1, d > 128 ? 3 : 4);
  static constexpr int producer_warps = preparing_warps + 1;

  // Every thread that touches a stage arrives for itself, and waits for each that wrote what it
  // reads. One lane could speak for its warp, but racecheck cannot follow such chains.
  TILE_DEVICE Shared() {
    for (int stage = 0; stage < stages; ++stage) {
      loaded[stage].initialize(uses_tma ? warp_size : 2 * warp_size);  // A lane, and its copies.
      prepared[stage].initialize(warp_size);
      released[stage].initialize(warp_size + block_threads);
    }
    fence_barrier_init();
  }

  Stage ring[stages];
  Barrier loaded[stages];
  Barrier prepared[stages];
  Barrier released[stages];
};

using Position = PipelineState<Shared::stages>;
