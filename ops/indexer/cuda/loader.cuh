// One warp follows the page table, and fills a ring of stages with keys and their scales.
#pragma once

#include "ops/indexer/cuda/schedule.cuh"
#include "tile/block.cuh"
#include "tile/stages.cuh"
#include "tile/tma.cuh"

namespace opkiln::indexer {

inline constexpr int key_bytes = d * sizeof(k_cache_type);
inline constexpr int key_chunks = key_bytes / 16;
/// A step falls into runs of this many keys, none of which leaves its page.
inline constexpr int run_keys = tile::min(page_size & -page_size, step_keys);

/// The keys are not swizzled, so a run of them can come as one bulk copy.
struct alignas(line_bytes) Stage {
  uint4 keys[step_keys][key_chunks];
  float scales[step_keys];
};

/// A plain load waits behind the copies in flight, so the pages of many runs are looked up at once.
inline constexpr int lookup_runs = 256;

/// Every thread arrives at the barriers for itself, since racecheck cannot follow one lane that
/// speaks for its warp.
template <int stages>
struct Ring {
  TILE_DEVICE void initialize() {
    barriers.initialize(warp_size, block_warps);
    job_barriers.initialize(1, block_warps);
  }

  Stage stage[stages];
  ThreadStageBarriers<stages> barriers;
  int pages[lookup_runs];
  /// A job goes ahead of its keys, so that its queries need not wait behind those. One with no
  /// queries ends the block's work.
  Job jobs[2];
  ThreadStageBarriers<2> job_barriers;
};

/// Where a key starts in the cache, or its scale in k_scales.
TILE_DEVICE auto address_in(const auto& paged, int page, u32 key) {
  return paged.data() + page * paged.stride(0) + key % page_size * paged.stride(1);
}

/// Whether runs are long enough for bulk copies, and dense and aligned as those need.
TILE_DEVICE bool has_bulk_runs(const Arguments& p) {
  const bool has_bulk_scales = p.k_scales.stride(1) == 1 && p.k_scales.stride(0) % 4 == 0 &&
                               reinterpret_cast<u64>(p.k_scales.data()) % 16 == 0;
  return run_keys >= 16 && p.k_cache.stride(1) == d && (!has_k_scales || has_bulk_scales);
}

template <int stages>
class Loader {
 public:
  TILE_DEVICE Loader(const Arguments& p, Ring<stages>& ring) : p_(p), ring_(ring) {}

  TILE_DEVICE void load(const Job& job) {
    announce(job);
    for (int key = job.begin; key < job.end; key += step_keys, at_.advance()) {
      const u32 run = static_cast<u32>(key - job.begin) / run_keys % lookup_runs;
      if (run == 0) look_up_pages(job, key);
      const int* pages = ring_.pages + run;
      Stage& stage = ring_.stage[at_.stage];
      Barrier& full = ring_.barriers.full(at_.stage);
      ring_.barriers.wait_until_free(at_);
      if constexpr (is_hopper) {
        // Bulk copies have L2 evict their keys first, which would not suit a later tile.
        if (job.is_only_tile && has_bulk_runs(p_)) {
          copy_runs(stage, pages, key, full);
          continue;
        }
      }
      copy_chunks(stage, pages, key);
      if constexpr (has_k_scales) copy_scales(stage, pages, key);
      full.arrive_after_copies();
    }
  }

  TILE_DEVICE void finish() {
    announce({});
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  TILE_DEVICE void announce(const Job& job) {
    ring_.job_barriers.wait_until_free(job_at_);
    if (lane_index() == 0) {
      ring_.jobs[job_at_.stage] = job;
      ring_.job_barriers.full(job_at_.stage).arrive();
    }
    job_at_.advance();
  }

  /// The runs past the tile's keys repeat the last page. Their scores are never stored.
  TILE_DEVICE void look_up_pages(const Job& job, int first_key) {
    const u32 last_key = min(ceil_div(job.end, step_keys) * step_keys, job.length) - 1;
    int pages[lookup_runs / warp_size];
#pragma unroll
    for (int run = 0; run < lookup_runs; run += warp_size) {
      const u32 key = min<u32>(first_key + (run + lane_index()) * run_keys, last_key);
      pages[run / warp_size] = page_at(p_, job.sequence, key / page_size);
    }
    __syncwarp();
#pragma unroll
    for (int run = 0; run < lookup_runs; run += warp_size) {
      ring_.pages[run + lane_index()] = pages[run / warp_size];
    }
    __syncwarp();
  }

  TILE_DEVICE void copy_scales(Stage& stage, const int* pages, u32 first_key) const {
#pragma unroll
    for (int first = 0; first < step_keys; first += warp_size) {
      const u32 row = first + lane_index();
      copy_word_async(&stage.scales[row],
                      address_in(p_.k_scales, pages[row / run_keys], first_key + row));
    }
  }

  TILE_DEVICE void copy_runs(Stage& stage, const int* pages, u32 first_key, Barrier& full) const {
    if (elect_lane()) {
      full.arrive(warp_size - 1);
      full.arrive_expecting(sizeof(stage.keys) + has_k_scales * sizeof(stage.scales));
#pragma unroll
      for (int row = 0; row < step_keys; row += run_keys) {
        const int page = pages[row / run_keys];
        load_bytes_once(stage.keys[row], address_in(p_.k_cache, page, first_key + row),
                        run_keys * key_bytes, full);
        if constexpr (has_k_scales) {
          load_bytes_once(&stage.scales[row], address_in(p_.k_scales, page, first_key + row),
                          run_keys * 4, full);
        }
      }
    }
    __syncwarp();
  }

  TILE_DEVICE void copy_chunks(Stage& stage, const int* pages, u32 first_key) const {
    constexpr int pass_keys = warp_size / key_chunks;
    constexpr int together = tile::max(run_keys, pass_keys);
    const u32 chunk = lane_index() % key_chunks;
#pragma unroll 4
    for (int first = 0; first < step_keys; first += together) {
      const u32 row = first + lane_index() / key_chunks;
      const k_cache_type* from = address_in(p_.k_cache, pages[row / run_keys], first_key + row);
#pragma unroll
      for (int i = 0; i < together; i += pass_keys, from += pass_keys * p_.k_cache.stride(1)) {
        copy_word_async(&stage.keys[row + i][chunk], reinterpret_cast<const uint4*>(from) + chunk);
      }
    }
  }

  const Arguments& p_;
  Ring<stages>& ring_;
  PipelineState<stages> at_;
  PipelineState<2> job_at_;
};

}  // namespace opkiln::indexer
