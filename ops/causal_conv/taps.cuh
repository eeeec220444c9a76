// The weights or the state of a thread's channels. They move in vectors in either usual layout.
#pragma once

using namespace tile;

using Channels = RowTile<1, block_threads * run, block_threads, run>::PerColumn;

template <int count>
struct Taps {
  Channels of[count];
};

/// As layouts.cpp tells them apart.
enum class TapOrder { strided, taps_adjacent, channels_adjacent };

template <class T, int count, int given_order>
class StoredTaps {
 public:
  /// `channel` is the block's first.
  TILE_DEVICE StoredTaps(T* data, i64 channel_stride, i64 tap_stride, int channel)
      : data_(data + (channel + threadIdx.x * run) * channel_stride),
        channel_stride_(channel_stride),
        tap_stride_(tap_stride),
        is_inside_(channel + threadIdx.x * run < channels) {}

  TILE_DEVICE Taps<count> load() const {
    Taps<count> taps;
    for_each_run([&](int vector) {
      if constexpr (order == TapOrder::strided) {
        for_each_element(vector, [&](int tap, int c) {
          taps.of[tap].slot(0, c) = is_inside_ ? to_float(*address(tap, c)) : 0;
        });
      } else {
        const auto loaded = is_inside_ ? load_vector<run>(start_of(vector)) : Run{};
        int i = 0;
        for_each_element(vector, [&](int tap, int c) { taps.of[tap].slot(0, c) = loaded[i++]; });
      }
    });
    return taps;
  }

  TILE_DEVICE void store(const Taps<count>& taps) const {
    if (!is_inside_) return;
    for_each_run([&](int vector) {
      float values[run];
      int i = 0;
      for_each_element(vector, [&](int tap, int c) {
        values[i++] = taps.of[tap].slot(0, c);
        if constexpr (order == TapOrder::strided) *address(tap, c) = from_float<T>(values[i - 1]);
      });
      if constexpr (order != TapOrder::strided) {
        store_vector(start_of(vector), Run::generate([&](int at) { return values[at]; }));
      }
    });
  }

  TILE_DEVICE void prefetch() const {
    if (is_inside_) for_each_run([&](int vector) { prefetch_to_l2(start_of(vector)); });
  }

 private:
  static constexpr auto order = run == 1 ? TapOrder::strided : TapOrder{given_order};
  using Run = Vector<Unqualified<T>, run == 1 ? 2 : run>;

  template <class Visit>
  static TILE_DEVICE void for_each_run(Visit visit) {
#pragma unroll
    for (int vector = 0; vector < count; ++vector) visit(vector);
  }
  /// Calls `visit(tap, channel)` in the order of memory.
  template <class Visit>
  static TILE_DEVICE void for_each_element(int vector, Visit visit) {
#pragma unroll
    for (int i = 0; i < run; ++i) {
      const int flat = vector * run + i;
      order == TapOrder::taps_adjacent ? visit(flat % count, flat / count) : visit(vector, i);
    }
  }
  TILE_DEVICE T* start_of(int vector) const {
    return order == TapOrder::taps_adjacent ? data_ + vector * run : address(vector, 0);
  }
  TILE_DEVICE T* address(int tap, int c) const {
    return data_ + tap * tap_stride_ + c * channel_stride_;
  }

  T* data_;
  i64 channel_stride_;
  i64 tap_stride_;
  bool is_inside_;
};

TILE_DEVICE auto weight_taps(const Arguments& p, int channel) {
  return StoredTaps<const weight_type, width, weight_order>(p.weight.data(), p.weight.stride(0),
                                                            p.weight.stride(1), channel);
}

TILE_DEVICE auto state_taps(const Arguments& p, int row, int channel) {
  return StoredTaps<state_type, past, state_order>(p.state.data() + row * p.state.stride(0),
                                                   p.state.stride(1), p.state.stride(2), channel);
}
