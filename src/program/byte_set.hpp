// The addresses that strided tensors occupy, in a size that does not grow with their rows.
#pragma once

#include <vector>

#include "opkiln/tensor.hpp"

namespace opkiln::program {

class ByteSet {
 public:
  ByteSet() = default;
  explicit ByteSet(const Tensor& tensor) { add(tensor); }

  void add(const Tensor& tensor);
  [[nodiscard]] bool contains(const Tensor& tensor) const;
  [[nodiscard]] bool empty() const noexcept { return lattices_.empty(); }
  /// Members without a gap, from the lowest at or above `address`. Empty if there is none.
  [[nodiscard]] ByteRange run_from(std::int64_t address) const;

 private:
  /// One run of bytes, repeated along axes. Each step is longer than all that it repeats.
  struct Lattice {
    struct Axis {
      std::int64_t step;
      std::int64_t count;
    };

    [[nodiscard]] ByteRange run_from(std::int64_t address) const;

    ByteRange addresses;
    std::int64_t run;
    InlineVector<Axis, max_rank> axes;  ///< The innermost first.
  };

  static std::vector<Lattice> lattices_of(const Tensor& tensor);
  [[nodiscard]] bool contains(const Lattice& lattice) const;

  std::vector<Lattice> lattices_;
};

}  // namespace opkiln::program
