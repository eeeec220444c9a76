// Follows each tensor of a recording, by its memory, to an input, a constant or an earlier call.
#pragma once

#include <string>
#include <vector>

#include "program/byte_set.hpp"
#include "program/checksums.hpp"
#include "program/contents.hpp"
#include "program/range_index.hpp"

namespace opkiln::program {

/// One launch list in the making.
class Trace {
 public:
  Trace(std::span<const Tensor> given, std::span<const Constant> constants);

  void add_intermediate(const Tensor& fresh, const Buffer& owner = {});
  /// Refuses a tensor in unknown memory, or one that is read before any call has written it. The
  /// error starts with `name`.
  [[nodiscard]] Use find(const Tensor& tensor, bool read, bool written,
                         const std::string& name) const;
  void note_write(const Tensor& tensor, const Place& place);
  void check_plain_write(ByteRange addresses) const;
  [[nodiscard]] bool meets(ByteRange addresses) const {
    return !addresses_.meeting(addresses).empty();
  }
  /// Makes outputs of the intermediates that hold results.
  List finish(std::span<const Tensor> results);

  std::vector<Tensor> inputs;
  std::vector<Tensor> constant_values;
  std::optional<Device> device;  ///< Of the first real tensor.
  bool has_fakes = false;
  List list;

 private:
  struct Region {
    Place place;
    Tensor whole;
    ByteSet defined;
    Checksums checksums;  ///< Once it holds values.
    Buffer owner;
  };

  void add_given(Place::Kind kind, std::size_t index, const Tensor& tensor);
  void check_unchanged(const Tensor& view) const;
  Interface::View add_result(const Tensor& result, std::size_t index);

  std::vector<Region> regions_;
  RangeIndex addresses_;  ///< Of the regions.
};

}  // namespace opkiln::program
