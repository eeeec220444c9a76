// The tuned softmax: a row is read once and stays in registers. Narrow rows share a warp, and wide
// ones spread over a cluster.
#pragma once

#include "ops/softmax/parameters.cuh"
#include "ops/softmax/parts.cuh"
#include "tile/barrier.cuh"

namespace opkiln::softmax {

using tile::u32;

/// One chunk of a row, in registers. A lone 16-bit element fills the low half of one.
template <class T, int size>
struct Chunk {
  static constexpr bool lone = sizeof(T) * size == 2;
  static constexpr bool paired = sizeof(T) == 2 && !lone;
  using Vector = tile::Vector<T, lone ? 2 : size>;

  /// Makes it all -inf, which adds nothing to a row.
  TILE_DEVICE void clear() {
    constexpr u32 pair = tile::is_same<T, tile::bfloat16> ? 0xff80ff80U : 0xfc00fc00U;
#pragma unroll
    for (int w = 0; w < Vector::word_count; ++w)
      values.words[w] = sizeof(T) == 2 ? pair : 0xff800000U;
  }

  TILE_DEVICE void load(const T* address) {
    if constexpr (lone) {
      asm volatile("ld.global.u16 %0, [%1];" : "=r"(values.words[0]) : "l"(address) : "memory");
    } else {
      values = tile::load_vector<size>(address);
    }
  }

  /// Element i is `value(i)`.
  template <class Function>
  static TILE_DEVICE void store(T* address, Function value) {
    if constexpr (lone) {
      asm volatile("st.global.b16 [%0], %1;" ::"l"(address), "h"(tile::from_float<T>(value(0)).bits)
                   : "memory");
    } else {
      tile::store_vector(address, Vector::generate(value));
    }
  }

  Vector values;
};

/// Ignores NaN, which the sum carries. 16-bit elements are compared two at a time.
template <class T, int size, int count>
TILE_DEVICE float peak_of(const Chunk<T, size> (&chunks)[count]) {
  float peak = least_peak;
  if constexpr (Chunk<T, size>::paired) {
    tile::Vector<T, 2> pair{chunks[0].values.words[0]};
#pragma unroll
    for (int w = 1; w < count * size / 2; ++w) {
      const u32 word = chunks[w / (size / 2)].values.words[w % (size / 2)];
      if constexpr (tile::is_same<T, tile::bfloat16>) {
        asm("max.bf16x2 %0, %0, %1;" : "+r"(pair.words[0]) : "r"(word));
      } else {
        asm("max.f16x2 %0, %0, %1;" : "+r"(pair.words[0]) : "r"(word));
      }
    }
    peak = fmaxf(fmaxf(peak, pair[0]), pair[1]);
  } else {
#pragma unroll
    for (int i = 0; i < count * size; ++i) peak = fmaxf(peak, chunks[i / size].values[i % size]);
  }
  return peak;
}

/// Gives every warp of a row the parts of all of them. Declare it __shared__, one for each row.
template <int warps, int blocks>
struct Exchange {
  /// The whole cluster calls this and then `await_start`, before any `total`.
  TILE_DEVICE void start() {
    if constexpr (blocks > 1) {
      if (threadIdx.x == 0) {
        filled.initialize(1);
        filled.arrive_expecting(sizeof(parts));
        tile::publish_barriers();
      }
      tile::cluster_arrive_relaxed();
    }
  }
  TILE_DEVICE void await_start() {
    if constexpr (blocks > 1) tile::cluster_wait();
  }

  TILE_DEVICE Part total(Part own, u32 warp) {
    if constexpr (warps == 1) {
      return own;
    } else if constexpr (blocks == 1) {
      if (tile::lane_index() == 0) parts[warp] = own;
      __syncthreads();
      return total_of(parts);
    } else {
      // No block exits before all that is sent to it has come, so none needs a closing barrier.
      if (tile::lane_index() < blocks) send(own, warp, tile::lane_index());
      filled.wait(0);
      return total_of(parts);
    }
  }

  Part parts[warps];
  tile::Barrier filled;

 private:
  TILE_DEVICE void send(Part own, u32 warp, u32 block) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
            "r"(tile::address_in_block(tile::shared_address(&parts[warp]), block)),
        "f"(own.peak), "f"(own.sum), "r"(tile::address_in_block(filled.address(), block))
        : "memory");
  }
};

/// What a thread holds while the row's total is found, and so what it computes.
enum class Holding {
  exponentials,    ///< Probabilities, with one exponential an element.
  packed,          ///< The same from the 16-bit inputs: half the registers, twice the exponentials.
  inputs_for_log,  ///< Log probabilities.
};

template <class T, Holding holding, int width, int blocks, int block_rows>
TILE_DEVICE void softmax_rows(const RowsParameters& p) {
  constexpr Deal deal = Deal::of(width, sizeof(T));
  constexpr int size = deal.chunk_size;
  constexpr int round = deal.threads * size;  // Elements between a thread's chunks.
  constexpr int count = tile::ceil_div(width, round);
  constexpr int lanes = tile::min(deal.threads, tile::warp_size);
  constexpr int group_threads = deal.threads / blocks;
  __shared__ Exchange<deal.threads / lanes, blocks> exchanges[block_rows];

  // Find this thread's chunks. Threads past the last row repeat it, and store nothing.
  const u32 group = block_rows == 1 ? 0 : threadIdx.x / group_threads;
  const u32 thread = blockIdx.x % blocks * group_threads + threadIdx.x - group * group_threads;
  const u32 row = blockIdx.x / blocks * block_rows + group;
  auto& exchange = exchanges[group];
  exchange.start();
  const tile::RowOffsets offsets =
      p.axes.locate(block_rows == 1 ? row : tile::min(row, p.rows - 1));
  const T* row_start = static_cast<const T*>(p.x) + offsets.input;
  const T* x = row_start + thread * size;
  T* y = static_cast<T*>(p.y) + offsets.output + thread * size;
  const auto holds = [&](int c) {
    return (c + 1) * round <= width || thread * size < width - c * round;
  };

  // Without this, the compiler works out the address after the sum, and holds its terms until then.
  asm volatile("" : "+l"(y));

  // Spend the wait for the previous kernel on the trip from DRAM to L2.
  constexpr int prefetch_size = 16 / sizeof(T);
  const T* prefetched = row_start + thread * prefetch_size;
#pragma unroll
  for (int first = 0; first < width; first += deal.threads * prefetch_size) {
    if (first + deal.threads * prefetch_size <= width || thread * prefetch_size < width - first) {
      tile::prefetch_to_l2(prefetched + first);
    }
  }
  exchange.await_start();
  tile::wait_for_predecessor();
  tile::release_successor();

  // Put every load in flight before the first use.
  Chunk<T, size> chunks[count];
  chunks[count - 1].clear();
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (holds(c)) chunks[c].load(x + c * round);
  }

  const float peak = peak_of_lanes<lanes>(peak_of(chunks));
  float exponentials[count][size];
  float sum = 0;
#pragma unroll
  for (int c = 0; c < count; ++c) {
#pragma unroll
    for (int i = 0; i < size; ++i) {
      exponentials[c][i] = exponential(chunks[c].values[i], peak);
      sum += exponentials[c][i];
    }
  }
  const Part total = exchange.total({peak, sum_of_lanes<lanes>(sum)}, thread / lanes);
  if (block_rows > 1 && row >= p.rows) return;

  const float scale = scale_for(peak, total);
  const float log_sum = log_of_sum(total);
  // A sum has no sign, but the compiler cannot tell. Mixing this into the inputs makes it widen
  // them again, where it would keep the floats of the first pass and spill them.
  const u32 zero = Chunk<T, size>::paired ? __float_as_int(total.sum) >> 31 : 0;
#pragma unroll
  for (int c = 0; c < count; ++c) {
    if (!holds(c)) continue;
#pragma unroll
    for (u32& word : chunks[c].values.words) word ^= zero;
    Chunk<T, size>::store(y + c * round, [&](int i) {
      if constexpr (holding == Holding::exponentials) {
        return exponentials[c][i] * scale;
      } else if constexpr (holding == Holding::packed) {
        return exponential(chunks[c].values[i], peak) * scale;
      } else {
        return chunks[c].values[i] - total.peak - log_sum;
      }
    });
  }
}

}  // namespace opkiln::softmax
