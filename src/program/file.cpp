// A program's payload is a CBOR map. Launches are stored as data beside their cubins, so a file
// outlives the kernels and parameter structs of the release that wrote it.
#include <algorithm>
#include <bit>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "opkiln/doctor.hpp"
#include "opkiln/recorded_call.hpp"
#include "opkiln/selection.hpp"
#include "program/contents.hpp"
#include "storage/artifact_file.hpp"
#include "storage/cbor_file.hpp"

namespace opkiln {
namespace {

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
constexpr Names<6> patch_kinds{"pointer",    "number",        "workspace",
                               "tensor_map", "workspace_map", "integer"};

template <class Enum, std::size_t count>
Enum read_kind(const JsonField& name, const Names<count>& names) {
  const auto* found = std::ranges::find(names, name.text());
  if (found == names.end()) name.refuse(one_of({names.begin(), names.end()}));
  return static_cast<Enum>(found - names.begin());
}

template <class Items, class Read>
void fill(Items& items, const JsonField& list, const Read& read) {
  for (const JsonField& item : list.items()) items.push_back(std::invoke(read, item));
}

std::int64_t read_integer(const JsonField& field) { return field.integer(); }

Json write_view(const Interface::View& view) {
  return {{"in", place_kinds[static_cast<std::size_t>(view.place.kind)]},
          {"index", view.place.index},
          {"offset", view.place.offset},
          {"layout", view.layout}};
}

Interface::View read_view(const JsonField& map) {
  return {{read_kind<Place::Kind>(map["in"], place_kinds), map["index"].count<std::size_t>(),
           map["offset"].integer()},
          map["layout"].tensor()};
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
std::string read_name(const JsonField& map) {
  if (!map.has("slot")) return map["argument"].text();
  return fmt::format("#{}", map["slot"].count<Slot>());
}

Json write_launch(const Step& step, const Launch& launch) {
  const auto dims = [](const Dim3& sizes) { return Json::List{sizes.x, sizes.y, sizes.z}; };
  const auto patch = [&](const Patch& each) -> Json {
    return {{"kind", patch_kinds[static_cast<std::size_t>(each.kind)]},
            {"offset", each.offset},
            {"argument", each.is_in_workspace() ? "" : name_at(step, each.slot)},
            {"tensor_map", each.tensor_map},
            {"displacement", each.displacement}};
  };
  const auto tensor_map = [](const TensorMapSpec& each) -> Json {
    return {{"dtype", each.dtype},
            {"shape", Json::list(each.shape)},
            {"strides", Json::list(each.strides)},
            {"box", Json::list(each.box)},
            {"swizzle_bytes", each.swizzle_bytes}};
  };
  const auto* bytes = reinterpret_cast<const char*>(launch.parameter_bytes().data());
  return {{"entry", launch.entry},
          {"grid", dims(launch.grid)},
          {"block", dims(launch.block)},
          {"cluster", dims(launch.cluster)},
          {"shared_bytes", launch.shared_bytes},
          {"waits_for_predecessor", launch.waits_for_predecessor},
          {"cooperative", launch.cooperative},
          {"parameters", Json::Bytes{{bytes, launch.parameter_bytes().size()}}},
          {"patches", Json::list(launch.patches, patch)},
          {"tensor_maps", Json::list(launch.tensor_maps, tensor_map)}};
}

Launch read_launch(const Step& step, const JsonField& map) {
  const auto dims = [&](const char* name) {
    InlineVector<std::uint32_t, max_rank> sizes;
    fill(sizes, map[name], &JsonField::count<std::uint32_t>);
    if (sizes.size() != 3) map[name].refuse("three sizes");
    return Dim3{sizes[0], sizes[1], sizes[2]};
  };
  Launch launch;
  launch.entry = map["entry"].count<std::size_t>();
  launch.grid = dims("grid");
  launch.block = dims("block");
  launch.cluster = dims("cluster");
  launch.shared_bytes = map["shared_bytes"].count<std::uint32_t>();
  launch.waits_for_predecessor = map["waits_for_predecessor"].flag();
  launch.cooperative = map["cooperative"].flag();
  const auto bytes = std::as_bytes(std::span(map["parameters"].bytes()));
  if (bytes.size() > Launch::max_parameter_bytes) {
    fail(invalid, "a kernel's parameters are past the limit of {} bytes",
         Launch::max_parameter_bytes);
  }
  std::ranges::copy(bytes, launch.parameters(bytes.size()).begin());
  fill(launch.patches, map["patches"], [&](const JsonField& each) {
    return Patch{read_kind<Patch::Kind>(each["kind"], patch_kinds),
                 each["offset"].count<std::uint16_t>(),
                 static_cast<std::uint16_t>(slot_of(step, read_name(each))),
                 each["tensor_map"].count<std::uint16_t>(), each["displacement"].integer()};
  });
  fill(launch.tensor_maps, map["tensor_maps"], [](const JsonField& each) {
    TensorMapSpec spec{.dtype = each["dtype"].dtype(),
                       .swizzle_bytes = each["swizzle_bytes"].count<int>()};
    fill(spec.shape, each["shape"], read_integer);
    fill(spec.strides, each["strides"], read_integer);
    fill(spec.box, each["box"], &JsonField::count<int>);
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
    Json map{{"argument", each.name}, {"bits", std::bit_cast<std::uint32_t>(each.value)}};
    if (each.integer) map["integer"] = *each.integer;
    return map;
  };
  return {{"op", step.op},
          {"kernel", step.kernel},
          {"call", step.line},
          {"tensors", Json::list(step.uses, use)},
          {"numbers", Json::list(step.numbers, number)},
          {"workspace_bytes", step.workspace.bytes},
          {"zeroed_bytes", step.workspace.zeroed_bytes},
          {"artifact", step.artifact},
          {"pdl", step.pdl},
          {"launches", Json::list(step.launches, std::bind_front(write_launch, std::cref(step)))}};
}

Step read_step(const JsonField& map) {
  Step step{.op = map["op"].text(),
            .kernel = map["kernel"].text(),
            .line = map["call"].text(),
            .workspace = {map["workspace_bytes"].count<std::size_t>(),
                          map["zeroed_bytes"].count<std::size_t>()},
            .artifact = map["artifact"].count<std::size_t>(),
            .pdl = map["pdl"].flag()};
  Slot next = 0;
  fill(step.uses, map["tensors"], [&](const JsonField& each) {
    const auto [place, layout] = read_view(each);
    return Use{next++, place, layout, each["written"].flag(), read_name(each)};
  });
  fill(step.numbers, map["numbers"], [&](const JsonField& each) {
    return Number{next++, std::bit_cast<float>(each["bits"].count<std::uint32_t>()),
                  read_name(each),
                  each.has("integer") ? std::optional(each["integer"].integer()) : std::nullopt};
  });
  fill(step.launches, map["launches"], std::bind_front(read_launch, std::cref(step)));
  return step;
}

Json write_list(const List& list) {
  return {{"inputs", Json::list(list.interface.inputs)},
          {"mutated", Json::list(list.interface.mutated)},
          {"outputs", Json::list(list.interface.outputs)},
          {"results", Json::list(list.interface.results, write_view)},
          {"intermediate_bytes", Json::list(list.intermediate_bytes)},
          {"steps", Json::list(list.steps, write_step)}};
}

List read_list(const JsonField& map) {
  List list;
  fill(list.interface.inputs, map["inputs"], &JsonField::tensor);
  fill(list.interface.mutated, map["mutated"], &JsonField::flag);
  fill(list.interface.outputs, map["outputs"], &JsonField::tensor);
  fill(list.interface.results, map["results"], read_view);
  fill(list.intermediate_bytes, map["intermediate_bytes"], read_integer);
  fill(list.steps, map["steps"], read_step);
  return list;
}

std::uint64_t span_of(const Tensor& layout) {
  return static_cast<std::uint64_t>(layout.byte_range().end - layout.byte_range().begin);
}

Constant read_constant(const JsonField& map, const BulkReader& bulk) {
  const Tensor layout = map.tensor();
  if (!map.has(bulk_key)) return {.layout = layout, .values = layout};
  const std::size_t number = map[bulk_key].count<std::size_t>();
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

Contents read_contents(const JsonField& map, const BulkReader& bulk) {
  Contents contents{.returns_sequence = map["returns_sequence"].flag()};
  fill(contents.constants, map["constants"],
       [&](const JsonField& each) { return read_constant(each, bulk); });
  fill(contents.artifacts, map["artifacts"],
       [](const JsonField& each) { return std::make_shared<const Artifact>(read_artifact(each)); });
  fill(contents.lists, map["lists"], read_list);
  if (const std::string target = map["target"].text(); target != "cpu") {
    if (!target.starts_with("sm_")) map["target"].refuse("cpu or an architecture");
    contents.target = parse_target(target);
    contents.target.sm_count = map["sm_count"].count<int>();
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
    Json map = each.layout;
    if (constants == WithConstants::yes && !each.values.is_fake()) {
      map[bulk_key] = bulk.size();
      bulk.push_back({span_of(each.layout), std::bind_front(program::for_each_piece, each.values)});
    }
    return map;
  };
  const auto artifact = [](const auto& each) { return write_artifact(*each); };
  const Json map{{"release", version()},
                 {"target", to_string(target())},
                 {"sm_count", target().sm_count},
                 {"returns_sequence", returns_sequence()},
                 {"constants", Json::list(contents().constants, constant)},
                 {"artifacts", Json::list(contents().artifacts, artifact)},
                 {"lists", Json::list(contents().lists, write_list)}};
  write_cbor(path, program_format, map, bulk);
}

Program Program::load(const std::string& path) {
  std::optional<Program> loaded;
  read_cbor(path, program_format, [&](const JsonField& map, const BulkReader& bulk) {
    loaded = Program(read_contents(map, bulk));
  });
  return *loaded;  // NOLINT(bugprone-unchecked-optional-access): read_cbor called back or threw
}

}  // namespace opkiln
