// A program's payload is a CBOR map. Launches are stored as data beside their cubins, so a file
// outlives the kernels and parameter structs of the release that wrote it.
#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "core/cbor_file.hpp"
#include "core/fail.hpp"
#include "core/stored_value.hpp"
#include "core/text.hpp"
#include "cuda/artifact_json.hpp"
#include "opkiln/doctor.hpp"
#include "opkiln/recorded_call.hpp"
#include "opkiln/selection.hpp"
#include "program/contents.hpp"

namespace opkiln {
namespace {

using Json = nlohmann::json;
using program::Constant;
using program::Contents;
using program::Interface;
using program::List;
using program::Number;
using program::Place;
using program::Step;
using program::Use;

constexpr FileFormat program_format{"program", 2};
constexpr ErrorCode invalid = ErrorCode::invalid_argument;

// In the order of their enums.
template <std::size_t count>
using Names = std::array<std::string_view, count>;
constexpr Names<4> place_kinds{"input", "constant", "output", "intermediate"};
constexpr Names<5> patch_kinds{"pointer", "number", "workspace", "tensor_map", "workspace_map"};

template <class Enum, std::size_t count>
Enum kind_from(const Json& name, const Names<count>& names) {
  const std::string text = name;
  const auto* found = std::ranges::find(names, text);
  if (found == names.end()) fail(invalid, "{} is no known kind", opkiln::quoted(text));
  return static_cast<Enum>(found - names.begin());
}

template <class Items, class Convert = std::identity>
Json array_of(const Items& items, const Convert& convert = {}) {
  Json array = Json::array();
  for (const auto& item : items) array.push_back(convert(item));
  return array;
}

template <class Items, class Convert>
void fill(Items& items, const Json& array, const Convert& convert) {
  for (const Json& item : array.get_ref<const Json::array_t&>()) items.push_back(convert(item));
}

Json write_layout(const Tensor& layout) {
  return {{"dtype", to_string(layout.dtype)},
          {"shape", array_of(layout.shape)},
          {"strides", array_of(layout.strides)},
          {"alignment", layout.alignment()}};
}

Tensor read_layout(const Json& map) {
  Extents shape;
  Extents strides;
  fill(shape, map.at("shape"), integer_from<std::int64_t>);
  fill(strides, map.at("strides"), integer_from<std::int64_t>);
  return Tensor::fake(shape, parse_dtype(map.at("dtype").get<std::string>()), strides,
                      integer_from<int>(map.at("alignment")));
}

Json write_view(const Interface::View& view) {
  return {{"in", place_kinds[static_cast<std::size_t>(view.place.kind)]},
          {"index", view.place.index},
          {"offset", view.place.offset},
          {"layout", write_layout(view.layout)}};
}

Interface::View read_view(const Json& map) {
  return {
      {kind_from<Place::Kind>(map.at("in"), place_kinds),
       integer_from<std::size_t>(map.at("index")), integer_from<std::int64_t>(map.at("offset"))},
      read_layout(map.at("layout"))};
}

/// Empty if the call leaves that argument out.
std::string name_at(const Step& step, Slot slot) {
  const auto use = std::ranges::find(step.uses, slot, &Use::slot);
  if (use != step.uses.end()) return use->name;
  const auto number = std::ranges::find(step.numbers, slot, &Number::slot);
  return number != step.numbers.end() ? number->name : "";
}

/// A step that is read numbers its arguments in the file's order. The slot after those stays unset.
Slot slot_of(const Step& step, const std::string& name) {
  const auto use = std::ranges::find(step.uses, name, &Use::name);
  if (use != step.uses.end()) return use->slot;
  const auto number = std::ranges::find(step.numbers, name, &Number::name);
  return step.uses.size() + static_cast<Slot>(number - step.numbers.begin());
}

/// Format 1 has the slot of release 0.1, which becomes a name that no parameter can have.
std::string read_name(const Json& map) {
  if (!map.contains("slot")) return map.at("argument");
  return fmt::format("#{}", integer_from<Slot>(map.at("slot")));
}

Json write_launch(const Step& step, const Launch& launch) {
  const auto dims = [](const Dim3& sizes) { return Json{sizes.x, sizes.y, sizes.z}; };
  const auto patch = [&](const Patch& each) -> Json {
    return {{"kind", patch_kinds[static_cast<std::size_t>(each.kind)]},
            {"offset", each.offset},
            {"argument", each.is_in_workspace() ? "" : name_at(step, each.slot)},
            {"tensor_map", each.tensor_map},
            {"displacement", each.displacement}};
  };
  const auto tensor_map = [](const TensorMapSpec& each) -> Json {
    return {{"dtype", to_string(each.dtype)},
            {"shape", array_of(each.shape)},
            {"strides", array_of(each.strides)},
            {"box", array_of(each.box)},
            {"swizzle_bytes", each.swizzle_bytes}};
  };
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(launch.parameter_bytes().data());
  return {{"entry", launch.entry},
          {"grid", dims(launch.grid)},
          {"block", dims(launch.block)},
          {"cluster", dims(launch.cluster)},
          {"shared_bytes", launch.shared_bytes},
          {"waits_for_predecessor", launch.waits_for_predecessor},
          {"cooperative", launch.cooperative},
          {"parameters", Json::binary({bytes, bytes + launch.parameter_bytes().size()})},
          {"patches", array_of(launch.patches, patch)},
          {"tensor_maps", array_of(launch.tensor_maps, tensor_map)}};
}

Launch read_launch(const Step& step, const Json& map) {
  const auto dims = [&](const char* name) {
    const auto size = [&](int axis) { return integer_from<std::uint32_t>(map.at(name).at(axis)); };
    return Dim3{size(0), size(1), size(2)};
  };
  Launch launch;
  launch.entry = integer_from<std::size_t>(map.at("entry"));
  launch.grid = dims("grid");
  launch.block = dims("block");
  launch.cluster = dims("cluster");
  launch.shared_bytes = integer_from<std::uint32_t>(map.at("shared_bytes"));
  map.at("waits_for_predecessor").get_to(launch.waits_for_predecessor);
  map.at("cooperative").get_to(launch.cooperative);
  const auto bytes = std::as_bytes(std::span(map.at("parameters").get_binary()));
  if (bytes.size() > Launch::max_parameter_bytes) {
    fail(invalid, "a kernel's parameters are past the limit of {} bytes",
         Launch::max_parameter_bytes);
  }
  std::ranges::copy(bytes, launch.parameters(bytes.size()).begin());
  fill(launch.patches, map.at("patches"), [&](const Json& each) {
    return Patch{kind_from<Patch::Kind>(each.at("kind"), patch_kinds),
                 integer_from<std::uint16_t>(each.at("offset")),
                 static_cast<std::uint16_t>(slot_of(step, read_name(each))),
                 integer_from<std::uint16_t>(each.at("tensor_map")),
                 integer_from<std::int64_t>(each.at("displacement"))};
  });
  fill(launch.tensor_maps, map.at("tensor_maps"), [](const Json& each) {
    TensorMapSpec spec{.dtype = parse_dtype(each.at("dtype").get<std::string>()),
                       .swizzle_bytes = integer_from<int>(each.at("swizzle_bytes"))};
    fill(spec.shape, each.at("shape"), integer_from<std::int64_t>);
    fill(spec.strides, each.at("strides"), integer_from<std::int64_t>);
    fill(spec.box, each.at("box"), integer_from<int>);
    return spec;
  });
  return launch;
}

Json write_step(const Step& step) {
  const auto use = [](const Use& each) {
    Json map = write_view({each.place, each.layout});
    map["argument"] = each.name;
    map["written"] = each.written;
    return map;
  };
  const auto number = [](const Number& each) -> Json {
    return {{"argument", each.name}, {"bits", std::bit_cast<std::uint32_t>(each.value)}};
  };
  return {{"op", step.op},
          {"kernel", step.kernel},
          {"call", step.line},
          {"tensors", array_of(step.uses, use)},
          {"numbers", array_of(step.numbers, number)},
          {"workspace_bytes", step.workspace.bytes},
          {"zeroed_bytes", step.workspace.zeroed_bytes},
          {"artifact", step.artifact},
          {"pdl", step.pdl},
          {"launches", array_of(step.launches, std::bind_front(write_launch, std::cref(step)))}};
}

Step read_step(const Json& map) {
  Step step{.op = map.at("op"),
            .kernel = map.at("kernel"),
            .line = map.at("call"),
            .workspace = {integer_from<std::size_t>(map.at("workspace_bytes")),
                          integer_from<std::size_t>(map.at("zeroed_bytes"))},
            .artifact = integer_from<std::size_t>(map.at("artifact")),
            .pdl = map.at("pdl")};
  Slot next = 0;
  fill(step.uses, map.at("tensors"), [&](const Json& each) {
    const auto [place, layout] = read_view(each);
    return Use{next++, place, layout, each.at("written"), read_name(each)};
  });
  fill(step.numbers, map.at("numbers"), [&](const Json& each) {
    return Number{next++, std::bit_cast<float>(integer_from<std::uint32_t>(each.at("bits"))),
                  read_name(each)};
  });
  fill(step.launches, map.at("launches"), std::bind_front(read_launch, std::cref(step)));
  return step;
}

Json write_list(const List& list) {
  return {{"inputs", array_of(list.interface.inputs, write_layout)},
          {"mutated", list.interface.mutated},
          {"outputs", array_of(list.interface.outputs, write_layout)},
          {"results", array_of(list.interface.results, write_view)},
          {"intermediate_bytes", list.intermediate_bytes},
          {"steps", array_of(list.steps, write_step)}};
}

List read_list(const Json& map) {
  List list;
  fill(list.interface.inputs, map.at("inputs"), read_layout);
  map.at("mutated").get_to(list.interface.mutated);
  fill(list.interface.outputs, map.at("outputs"), read_layout);
  fill(list.interface.results, map.at("results"), read_view);
  fill(list.intermediate_bytes, map.at("intermediate_bytes"), integer_from<std::int64_t>);
  fill(list.steps, map.at("steps"), read_step);
  return list;
}

std::uint64_t span_of(const Tensor& layout) {
  return static_cast<std::uint64_t>(layout.byte_range().end - layout.byte_range().begin);
}

Constant read_constant(const Json& map, const BulkReader& bulk) {
  const Tensor layout = read_layout(map);
  if (!map.contains(bulk_key)) return {.layout = layout, .values = layout};
  const std::size_t number = map.at(bulk_key);
  if (bulk.size(number) != span_of(layout)) {
    fail(invalid, "a constant of {} has {} bytes", to_string(layout), bulk.size(number));
  }
  return program::owned_constant(Device::cpu(), layout,
                                 [&](std::byte* to) { bulk.read(number, to); });
}

/// Gives a step the slots that its op has in this release. New parameters may bring numbers.
void follow_declaration(Step& step, const Call& call) {
  step.numbers = program::numbers_of(call);
  for (Use& use : step.uses) use.slot = slot_count;  // Refused later, unless it is found.
  for (const Slot slot : call.tensor_slots()) {
    if (call.tensor(slot).numel() == 0) continue;
    const std::string name = call.slot_name(slot);
    // Format 1 lists the tensors in the call's order.
    const auto use = std::ranges::find_if(step.uses, [&](const Use& each) {
      return each.name == name || each.name.starts_with('#');
    });
    if (use == step.uses.end()) continue;
    use->slot = slot;
    use->name = name;
  }
}

/// The recorded kernel if this release and this processor have it, and otherwise their best.
void find_cpu_kernel(Step& step) {
  const Problem& problem = step.problem.emplace(parse_call(step.line).problem);
  follow_declaration(step, problem.call());
  if (problem.is_empty()) return;
  const auto named = kernels(problem, Target::cpu(), [&](const KernelMetadata& metadata) {
    return metadata.name == step.kernel;
  });
  const Kernel& kernel = named.empty() ? select_kernel(problem, Target::cpu()) : *named.front();
  step.on_cpu = dynamic_cast<const CpuKernel*>(&kernel);
  step.workspace = kernel.workspace(problem, Target::cpu());
}

Contents read_contents(const Json& map, const BulkReader& bulk) {
  Contents contents{.returns_sequence = map.at("returns_sequence")};
  fill(contents.constants, map.at("constants"),
       [&](const Json& each) { return read_constant(each, bulk); });
  fill(contents.artifacts, map.at("artifacts"),
       [](const Json& each) { return std::make_shared<const Artifact>(each.get<Artifact>()); });
  fill(contents.lists, map.at("lists"), read_list);
  if (map.at("target") != "cpu") {
    const std::string target = map.at("target");
    if (!target.starts_with("sm_")) fail(invalid, "the target is {}", opkiln::quoted(target));
    contents.target = parse_target(target);
    contents.target.sm_count = integer_from<int>(map.at("sm_count"));
    return contents;
  }
  if (!contents.artifacts.empty()) fail(invalid, "a program for the CPU holds CUDA kernels");
  for (List& list : contents.lists) std::ranges::for_each(list.steps, find_cpu_kernel);
  return contents;
}

}  // namespace

void Program::save(const std::string& path, WithConstants constants) const {
  std::vector<BulkSource> bulk;
  const auto constant = [&](const Constant& each) {
    Json map = write_layout(each.layout);
    if (constants == WithConstants::yes && !each.values.is_fake()) {
      map[bulk_key] = bulk.size();
      bulk.push_back({span_of(each.layout), std::bind_front(program::for_each_piece, each.values)});
    }
    return map;
  };
  const auto artifact = [](const auto& each) { return Json(*each); };
  const Json map{{"release", version()},
                 {"target", to_string(target())},
                 {"sm_count", target().sm_count},
                 {"returns_sequence", returns_sequence()},
                 {"constants", array_of(contents().constants, constant)},
                 {"artifacts", array_of(contents().artifacts, artifact)},
                 {"lists", array_of(contents().lists, write_list)}};
  write_cbor(path, program_format, map, bulk);
}

Program Program::load(const std::string& path) {
  std::optional<Program> loaded;
  read_cbor(path, program_format, [&](const Json& map, const BulkReader& bulk) {
    loaded = Program(read_contents(map, bulk));
  });
  return *loaded;  // NOLINT(bugprone-unchecked-optional-access): read_cbor called back or threw
}

}  // namespace opkiln
