// A team is the threads that run one task of a formula. All run every line of it, and divide only
// the loops below among them. Writes in such a loop are visible to the whole team after it.
#pragma once

#include "tile/formula/arguments.cuh"
#ifdef __CUDACC__
#include "tile/grid.cuh"
#endif

namespace tile {

/// One thread on the host. On a GPU: neighbouring lanes of a warp, or the whole block.
template <class Real, int threads>
struct Team {
  /// Calls `visit(i)` for each `i` below `count`, in any order.
  template <class Visit>
  TILE_PORTABLE void each(i64 count, Visit visit) const {
    sync();
#ifdef __CUDACC__
#pragma unroll 1  // Loads cannot pass the stores, so unrolling would only cost registers.
#endif
    for (i64 i = member; i < count; i += threads) visit(i);
    sync();
  }
  template <class Action>
  TILE_PORTABLE void once(Action action) const {
    each(1, [&](i64) { action(); });
  }

  /// Combines `term(i)` for each `i` below `count`, in a fixed order. Every thread gets the same
  /// bits. `combine` is associative and commutative. T is a number, or a struct of them.
  template <class T, class Term, class Combine>
  TILE_PORTABLE T reduce(i64 count, T identity, Term term, Combine combine) const {
    T value = identity;
#ifdef __CUDACC__
#pragma unroll 4
#endif
    for (i64 i = member; i < count; i += threads) value = combine(value, term(i));
    return across_threads(value, combine);
  }
  /// Sums in float64, so that the error does not grow with the count.
  template <class Term>
  TILE_PORTABLE Real sum(i64 count, Term term) const {
    return static_cast<Real>(reduce(count, 0.0, term, [](double a, double b) { return a + b; }));
  }
  /// Skips NaN. With no terms it gives -infinity.
  template <class Term>
  TILE_PORTABLE Real max(i64 count, Term term) const {
    return reduce(count, Real(-infinity), term, [](Real a, Real b) { return b > a ? b : a; });
  }

  /// Gives every thread the `value` of the one whose `member` is `from`.
  template <class T>
  TILE_PORTABLE T broadcast(T value, [[maybe_unused]] int from) const {
    static_assert(threads <= warp_size, "broadcast() needs a team of at most one warp");
#ifdef __CUDACC__
    if constexpr (threads > 1) value = __shfl_sync(lanes(), value, from, threads);
#endif
    return value;
  }

  /// Copies `from` into `to`, and pads with zeros. If the dtypes are equal, the bits are kept.
  template <class To, class From>
  TILE_PORTABLE void copy(const Row<To>& to, const Row<From>& from) const {
    static_assert(To::is_written, "copy() takes the row to write first");
#ifdef __CUDACC__
    copy_elements(to, from, to.tensor->elements, from.tensor->elements);
#else
    const HostElements& elements = to.tensor->elements;
    const i64 bytes = elements.bytes;
    const auto address = [&](const auto& row, i64 i) {
      return static_cast<u8*>(row.tensor->data) + (row.offset_of(i) * bytes);
    };
    const auto is_dense = [](const auto& row) {
      return row.stride() == 1 && row.tensor->group_axis != row.tensor->rank - 1;
    };
    const bool moves_bits =
        elements.exact == nullptr && elements.dtype == from.tensor->elements.dtype;
    const i64 shared = moves_bits ? min(to.size, from.size) : 0;
    const auto copy_each = [&](auto bits) {
      const auto* source = static_cast<const decltype(bits)*>(from.tensor->data);
      auto* target = static_cast<decltype(bits)*>(to.tensor->data);
      for (i64 i = 0; i < shared; ++i) target[to.offset_of(i)] = source[from.offset_of(i)];
    };
    if (shared > 0 && is_dense(to) && is_dense(from)) {
      __builtin_memmove(address(to, 0), address(from, 0), shared * bytes);
    } else if (bytes <= 2) {
      bytes == 1 ? copy_each(u8{}) : copy_each(u16{});
    } else {
      bytes == 4 ? copy_each(u32{}) : copy_each(u64{});
    }
    const bool pads_with_zeros = bit_cast<u32>(from.tensor->number) == 0;
    if (moves_bits && pads_with_zeros && is_dense(to) && shared < to.size) {
      __builtin_memset(address(to, shared), 0, (to.size - shared) * bytes);
    } else {
      for (i64 i = shared; i < to.size; ++i) to.set(from.get(i), i);
    }
#endif
  }

  int member;
  Real* state;  ///< The task's own scratch, uninitialised.

 private:
#ifdef __CUDACC__
  template <class To, class From, class T, class Source>
  TILE_DEVICE void copy_elements(const To& to, const From& from, Elements<T>,
                                 Elements<Source>) const {
    if constexpr (is_same<T, Source>) {
      // A thread puts this many loads in flight before its first store.
      constexpr int batch = 8;
      const T padding = narrow<T>(from.tensor->number);
      sync();
#pragma unroll 1
      for (i64 first = member; first < to.size; first += batch * threads) {
        T values[batch];
#pragma unroll
        for (int n = 0; n < batch; ++n) {
          const i64 i = first + n * threads;
          values[n] =
              from.holds(i) ? static_cast<const T*>(from.tensor->data)[from.offset_of(i)] : padding;
        }
#pragma unroll
        for (int n = 0; n < batch; ++n) {
          const i64 i = first + n * threads;
          if (to.holds(i)) static_cast<T*>(to.tensor->data)[to.offset_of(i)] = values[n];
        }
      }
      sync();
    } else {
      each(to.size, [&](i64 i) { to.set(from.get(i), i); });
    }
  }

  /// The team's lanes in this warp.
  static TILE_DEVICE u32 lanes() {
    if constexpr (threads >= warp_size) {
      return all_lanes;
    } else {
      return ((1U << threads) - 1) << (threadIdx.x % warp_size / threads * threads);
    }
  }
  TILE_DEVICE void sync() const {
    if constexpr (threads > 1 && threads <= warp_size) __syncwarp(lanes());
    if constexpr (threads > warp_size) __syncthreads();
  }

  template <class T, class Combine>
  TILE_DEVICE T across_threads(T value, Combine combine) const {
    if constexpr (threads > 1) {
      // Shuffles move 32-bit words, so even a bool is padded to one.
      struct alignas(4) alignas(T) Padded {
        T value;
      };
      struct Words {
        u32 of[sizeof(Padded) / 4];
      };
      for (int distance = 1; distance < min(threads, warp_size); distance *= 2) {
        Words words = bit_cast<Words>(Padded{value});
        for (u32& word : words.of) word = __shfl_xor_sync(lanes(), word, distance);
        const T other = bit_cast<Padded>(words).value;
        // Both lanes combine in the same order, or a tie (0 and -0) would give different bits.
        const bool is_upper = (member & distance) != 0;
        value = combine(is_upper ? other : value, is_upper ? value : other);
      }
      if constexpr (threads > warp_size) {
        __shared__ Words parts[threads / warp_size];
        __syncthreads();
        if (member % warp_size == 0) parts[member / warp_size] = bit_cast<Words>(Padded{value});
        __syncthreads();
        value = bit_cast<Padded>(parts[0]).value;
        for (int warp = 1; warp < threads / warp_size; ++warp) {
          value = combine(value, bit_cast<Padded>(parts[warp]).value);
        }
      }
    }
    return value;
  }
#else
  void sync() const {}
  template <class T, class Combine>
  [[nodiscard]] T across_threads(T value, Combine /*combine*/) const {
    return value;
  }
#endif
};

/// A launch's `count` tasks, in rows of `columns`. Each team has `state_size` floats of scratch.
struct TaskGrid {
  i64 count;
  i64 columns;
  i64 state_size;
  float* states;  ///< Null if they lie in shared memory.
};

/// Smaller teams share a block of this many threads.
inline constexpr int least_formula_threads = 128;

}  // namespace tile
