#include "program/byte_set.hpp"

#include <algorithm>
#include <limits>

#include "program/contents.hpp"

namespace opkiln::program {
namespace {

constexpr std::int64_t nowhere = std::numeric_limits<std::int64_t>::max();

std::int64_t length_of(ByteRange range) { return range.end - range.begin; }

ByteRange shifted(ByteRange range, std::int64_t by) { return {range.begin + by, range.end + by}; }

}  // namespace

ByteRange ByteSet::Lattice::run_from(std::int64_t address) const {
  if (address >= addresses.end) return {nowhere, nowhere};
  std::int64_t begin = addresses.begin;
  std::int64_t span = length_of(addresses);
  for (std::size_t axis = axes.size(); axis-- > 0 && address > begin;) {
    const auto [step, count] = axes[axis];
    span -= (count - 1) * step;
    begin += (address - begin) / step * step;
    if (address >= begin + span) begin += step;  // It lies in the gap after that repeat.
  }
  return {std::max(begin, address), begin + run};
}

std::vector<ByteSet::Lattice> ByteSet::lattices_of(const Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  const std::int64_t element = size_of(tensor.dtype);
  std::vector<Lattice::Axis> axes;
  for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    axes.push_back({std::abs(tensor.strides[axis]) * element, tensor.shape[axis]});
  }
  std::ranges::sort(axes, {}, &Lattice::Axis::step);
  const std::int64_t lowest = addresses_of(tensor).begin;
  Lattice first{.addresses = {lowest, lowest + element}, .run = element};
  std::vector<std::int64_t> shifts{0};
  for (const auto& [step, count] : axes) {
    const std::int64_t growth = (count - 1) * step;
    Lattice::Axis* const outer = first.axes.empty() ? nullptr : &first.axes.back();
    if (outer == nullptr && step <= first.run) {
      first.run += growth;
    } else if (outer != nullptr && step % outer->step == 0 && step <= outer->step * outer->count) {
      outer->count += growth / outer->step;
    } else if (step >= length_of(first.addresses)) {
      first.axes.push_back({step, count});
    } else {  // The repeats interleave, so each is a lattice of its own.
      const std::size_t known = shifts.size();
      for (std::int64_t shift = step; shift <= growth; shift += step) {
        for (std::size_t i = 0; i < known; ++i) shifts.push_back(shifts[i] + shift);
      }
      continue;
    }
    first.addresses.end += growth;
  }
  std::vector<Lattice> lattices(shifts.size(), first);
  for (std::size_t i = 0; i < shifts.size(); ++i) {
    lattices[i].addresses = shifted(first.addresses, shifts[i]);
  }
  return lattices;
}

void ByteSet::add(const Tensor& tensor) {
  if (!empty() && contains(tensor)) return;
  for (const Lattice& lattice : lattices_of(tensor)) {
    Lattice* const last = empty() ? nullptr : &lattices_.back();
    // Neighbours are merged, so that a tensor written row by row stays one run.
    if (last != nullptr && last->axes.empty() && lattice.axes.empty() &&
        last->addresses.end == lattice.addresses.begin) {
      last->addresses.end += lattice.run;
      last->run += lattice.run;
    } else {
      lattices_.push_back(lattice);
    }
  }
}

ByteRange ByteSet::run_from(std::int64_t address) const {
  ByteRange lowest{nowhere, nowhere};
  for (const Lattice& lattice : lattices_) {
    const ByteRange run = lattice.run_from(address);
    if (std::pair(run.begin, -run.end) < std::pair(lowest.begin, -lowest.end)) lowest = run;
  }
  return lowest;
}

bool ByteSet::contains(const Lattice& lattice) const {
  const ByteRange all = lattice.addresses;
  if (run_from(all.begin).begin != all.begin) return false;
  if (run_from(all.begin).end >= all.end) return true;

  // Cut it into repeats. A single run is cut at the longest step of the set, if that is shorter.
  Lattice repeat = lattice;
  Lattice::Axis outer{.step = 1};
  if (lattice.axes.empty()) {
    for (const Lattice& own : lattices_) {
      if (own.axes.empty() || !intersect(own.addresses, all)) continue;
      outer.step = std::max(outer.step, own.axes.back().step);
    }
    outer.count = lattice.run / outer.step;
    if (outer.step == 1 || outer.count < 2) {
      for (std::int64_t at = all.begin; at < all.end; at = run_from(at).end) {
        if (run_from(at).begin != at) return false;
      }
      return true;
    }
    repeat.run = outer.step;
    repeat.addresses.end = all.begin + outer.step;
    if (!contains(Lattice{{all.end - outer.step, all.end}, outer.step})) return false;
  } else {
    outer = lattice.axes.back();
    repeat.axes.resize(lattice.axes.size() - 1);
    repeat.addresses.end -= (outer.count - 1) * outer.step;
  }

  const ByteRange first = repeat.addresses;
  for (std::int64_t index = 0; index < outer.count;) {
    repeat.addresses = shifted(first, index * outer.step);
    if (!contains(repeat)) return false;
    // Lattices that repeat as this one does give the same answer, until one of them ends.
    std::int64_t same_until = nowhere;
    for (const Lattice& own : lattices_) {
      if (!intersect(own.addresses, repeat.addresses)) continue;
      const bool repeats = own.axes.empty() || outer.step % own.axes.back().step == 0;
      same_until = std::min(same_until, repeats ? own.addresses.end : first.end);
    }
    index = std::max(index, (same_until - first.end) / outer.step) + 1;
  }
  return true;
}

bool ByteSet::contains(const Tensor& tensor) const {
  return std::ranges::all_of(lattices_of(tensor),
                             [&](const Lattice& lattice) { return contains(lattice); });
}

}  // namespace opkiln::program
