// The indexer on tensor cores. Keys are the rows of a product and heads its columns, so the sum
// over heads stays within a quad. Each warpgroup holds its own queries, and all share the keys.
#pragma once

#include "ops/indexer/cuda/epilogue.cuh"
#include "tile/sequence_scan.cuh"

using namespace opkiln::indexer;

template <int stages>
struct Buffers {
  QueryTile queries[warpgroups];
  alignas(8) float weights[warpgroups][columns];
  Ring<stages> ring;
};

struct Shared {
  static constexpr int producer_warps = 1;
  /// For the stages after the first, less what the driver and alignment take.
  static constexpr int room = shared_limit / resident - static_cast<int>(sizeof(Buffers<1>)) - 1024;
  static constexpr int stages =
      clamp<int>(1 + room / static_cast<int>(sizeof(Stage)), 2, 4 * warpgroups);

  TILE_DEVICE Shared() { buffers.ring.initialize(); }

  union {
    Buffers<stages> buffers;
    /// So that only `resident` blocks fit on an SM. With PDL they would pile up on the first free
    /// ones.
    u8 least[shared_limit / (resident + 1) + 1024];
  };
};

/// A warpgroup takes on the queries from `first` to `last`.
TILE_DEVICE void switch_queries(const Arguments& p, auto& buffers, int warpgroup, int first,
                                int last) {
  const u32 column = threadIdx.x % warpgroup_size % columns;
  const int token = min<int>(first + column / heads, last);
  const float weight = p.weights.get(token, column % heads) *
                       (has_q_scales ? p.q_scales.get(token, column % heads) : 1);
  // The other warps may still be reading the last ones.
  named_barrier_sync<warpgroup_size>(2 + warpgroup);
  store_queries(buffers.queries[warpgroup], p, first, last);
  if (threadIdx.x % warpgroup_size < columns) buffers.weights[warpgroup][column] = weight;
  named_barrier_sync<warpgroup_size>(2 + warpgroup);
}

/// Each warp takes a token at a time, while the loader finds its first job.
TILE_DEVICE void describe_queries(const Arguments& p) {
  for (int token = warp_index() * gridDim.x + blockIdx.x; token < p.tokens;
       token += block_warps * gridDim.x) {
    const Query query = find_query(p, token, causal, WarpTeam{});
    if (lane_index() > 0) continue;
    p.lengths.set(query.length, token);
    p.sequences.set(query.sequence, token);
  }
}

/// By default the start of the cache would come, which the page table need not name.
TILE_DEVICE void prefetch(const Arguments&) {}

TILE_DEVICE void produce(const Arguments& p, Shared& shared) {
  Loader loader(p, shared.buffers.ring);
  for_each_job(p, [&](const Job& job) { loader.load(job); });
  loader.finish();
}

TILE_DEVICE void kernel(const Arguments& p, Shared& shared) {
  describe_queries(p);
  auto& [queries, weights, ring] = shared.buffers;
  const int warpgroup = warp_index() / 4;
  const int first_query = warpgroup * warpgroup_queries;
  const auto release = [](auto& barriers, auto& at) {
    barriers.release(PerThreadRelease{at.stage});
    at.advance();
  };
  PipelineState<Shared::stages> at;
  for (PipelineState<2> job_at;;) {
    ring.job_barriers.wait(job_at);
    const Job job = ring.jobs[job_at.stage];
    release(ring.job_barriers, job_at);
    const int steps = uniform(ceil_div(job.end - job.begin, step_keys));
    if (steps == 0) return;
    if (first_query >= uniform(job.queries)) {
      for (int step = 0; step < steps; ++step) {
        ring.barriers.wait(at);
        release(ring.barriers, at);
      }
      continue;
    }

    switch_queries(p, shared.buffers, warpgroup, job.token + first_query,
                   job.token + job.queries - 1);
    Epilogue epilogue(p, job, first_query, weights[warpgroup]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ring.barriers.wait(at);
      const Stage& stage = ring.stage[at.stage];
      KeyFragments keys;
      load_keys(keys, stage);
      const float key_scale = has_k_scales ? stage.scales[Epilogue::row()] : 1;
      release(ring.barriers, at);
      float products[columns / 2];
      multiply(products, keys, queries[warpgroup]);
      epilogue.store(products, key_scale);
    }
  }
}
