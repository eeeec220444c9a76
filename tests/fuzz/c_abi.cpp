// The C ABI's arguments. An input is JSON that spells out the structs, in which null is a null
// pointer. Any value may be wrong, but a pointer has the memory that its struct claims.
#include <algorithm>
#include <array>

#include "capi/convert.hpp"
#include "core/call_key.hpp"
#include "fuzzer.hpp"
#include "opkiln/opkiln.h"
#include "opkiln/options.hpp"
#include "opkiln/program.hpp"
#include "opkiln/registry.hpp"
#include "problems.hpp"

namespace opkiln::fuzz {
namespace {

// ---- Seeds ----

Json spelt(const Extents& extents) { return std::vector(extents.begin(), extents.end()); }
Json spelt(DType dtype) { return {dlpack_code(dtype), 8 * size_of(dtype), 1}; }

Json spelt(const Tensor& tensor) {
  return {{"device", {OPKILN_DEVICE_CPU, 0}},
          {"dtype", spelt(tensor.dtype)},
          {"shape", spelt(tensor.shape)},
          {"strides", spelt(tensor.strides)},
          {"byte_offset", 0},
          {"data", true}};
}

Json spelt(std::string_view name, const Argument& argument) {
  // In the order of Argument's alternatives.
  constexpr std::array tags{OPKILN_VALUE_NONE,    OPKILN_VALUE_TENSOR,  OPKILN_VALUE_NUMBER,
                            OPKILN_VALUE_INTEGER, OPKILN_VALUE_FLAG,    OPKILN_VALUE_TEXT,
                            OPKILN_VALUE_DTYPE,   OPKILN_VALUE_INTEGERS};
  const auto content = []<class T>(const T& value) -> Json {
    if constexpr (std::is_same_v<T, std::monostate>) {
      return nullptr;
    } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string_view>) {
      return value;
    } else {
      return spelt(value);
    }
  };
  return {name, tags[argument.index()], std::visit(content, argument)};
}

Json spelt(const Call& call) {
  Json json{{"op", call.op->name}};
  for (Slot slot = 0; slot < call.op->parameters.size(); ++slot) {
    json["arguments"].push_back(spelt(call.slot_name(slot), call.inputs[slot]));
  }
  for (std::size_t i = 0; i < call.operand_names.size(); ++i) {
    json["operands"].push_back(spelt(call.operand_names[i], call.inputs[call.operand_slot(i)]));
  }
  for (const Tensor& output : call.outputs) json["outputs"].push_back(spelt(output));
  return json;
}

void save_program() {
  const auto function = [](Recorder& recorder, std::span<const Tensor> inputs) {
    const Tensor y = recorder.empty(inputs[0].shape, inputs[0].dtype);
    run(Call(registry().op("softmax")).set("x", inputs[0]).add_output(y));
    return std::vector{y};
  };
  record(function, {Tensor::fake({4, 4}, DType::bfloat16)}, {.target = Target::cpu()})
      .save(scratch_path("program"));
}

Seeds c_abi_seeds() {
  save_program();
  Seeds seeds;
  const auto add = [&](const char* request, const Json& call, const std::vector<Json>& options) {
    seeds.push_back(text_of({{"request", request}, {"call", call}, {"options", options}}));
  };
  for (const Problem& problem : example_problems()) {
    if (!is_small(problem)) continue;
    const Json call = spelt(problem.call());
    seeds.push_back(text_of({{"call", call},
                             {"then", call},
                             {"options", Json::array({spelt("up_to", true)})},
                             {"struct_size", sizeof(opkiln_run_options)},
                             {"workspace_shortfall", 0}}));
    add("explain", call, {spelt("target", std::string_view("sm_90"))});
  }
  for (const Op* op : registry().ops()) {
    const Json name = spelt("op", std::string_view(op->name));
    const Workload& workload = op->workloads.front();
    std::vector options{name, spelt("workload", std::string_view(workload.name))};
    for (const auto& [axis, size] : workload.axes) options.push_back(spelt("axes." + axis, size));
    add("example", nullptr, options);
    add("op", nullptr, {name});
  }
  add("target", nullptr, {spelt("target", std::string_view("cuda:1"))});
  add("options", nullptr,
      {spelt("sm_limit", std::int64_t{4}), spelt("kernels.softmax", std::string_view("a"))});
  return seeds;
}

// ---- From JSON to the structs ----

std::int64_t integer(const Json& json) {
  return json.is_number_integer() ? json.get<std::int64_t>() : static_cast<int>(json == true);
}

/// Null where there is none.
const Json& member(const Json& json, const auto& key) {
  static const Json absent;
  if constexpr (std::is_integral_v<std::decay_t<decltype(key)>>) {
    return json.is_array() && std::cmp_less(key, json.size()) ? json[key] : absent;
  } else {
    return json.contains(key) ? json[key] : absent;
  }
}

/// Owns all that the structs point to.
class Structs {
 public:
  static const char* text(const Json& json) {
    return json.is_string() ? json.get_ref<const std::string&>().c_str() : nullptr;
  }

  std::span<const opkiln_value> values(const Json& json) {
    return array(json, [&](const Json& each) { return value(each); });
  }

  const opkiln_call* call(const Json& json) {
    if (!json.is_object()) return nullptr;
    const auto arguments = values(member(json, "arguments"));
    const auto operands = values(member(json, "operands"));
    const auto outputs =
        array(member(json, "outputs"), [&](const Json& each) { return tensor(each); });
    return kept(opkiln_call{text(member(json, "op")), arguments.data(), arguments.size(),
                            operands.data(), operands.size(), outputs.data(), outputs.size()});
  }

  TightMemory memory;

 private:
  template <class T>
  const T* kept(const T& item) {
    return new (memory.bytes(sizeof(T))) T(item);
  }

  template <class Convert, class T = std::invoke_result_t<Convert, Json>>
  std::span<const T> array(const Json& json, const Convert& convert) {
    if (!json.is_array()) return {};
    auto* items = static_cast<T*>(memory.bytes(json.size() * sizeof(T)));
    std::transform(json.begin(), json.end(), items, convert);
    return {items, json.size()};
  }

  static opkiln_dtype dtype(const Json& json) {
    return {static_cast<std::uint8_t>(integer(member(json, 0))),
            static_cast<std::uint8_t>(integer(member(json, 1))),
            static_cast<std::uint16_t>(integer(member(json, 2)))};
  }

  /// One that is too large becomes a fake. One that is empty or malformed gets a single byte.
  void give_memory(opkiln_tensor& given) {
    given.data = memory.bytes(1);
    attempt([&] {
      Tensor tensor = capi::to_tensor(given);
      // A plan takes any stride for an axis of one element, so that alone is not malformed.
      for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
        if (tensor.shape[axis] == 1) tensor.strides[axis] = 0;
      }
      if (!well_formed(tensor) || tensor.numel() == 0) return;
      if (is_small(tensor)) {
        given.data = static_cast<std::byte*>(memory.like(tensor).data) - given.byte_offset;
      } else {
        given.device.type = OPKILN_DEVICE_FAKE;
      }
    });
  }

  opkiln_tensor tensor(const Json& json) {
    const auto shape = array(member(json, "shape"), integer);
    const auto strides = array(member(json, "strides"), integer);
    const Json& device = member(json, "device");
    opkiln_tensor given{
        .device = {static_cast<std::int32_t>(integer(member(device, 0))),
                   static_cast<std::int32_t>(integer(member(device, 1)))},
        .ndim = static_cast<std::int32_t>(shape.empty() ? integer(member(json, "shape"))
                                                        : std::ssize(shape)),
        .dtype = dtype(member(json, "dtype")),
        .shape = shape.data(),
        .strides = strides.size() >= shape.size() ? strides.data() : nullptr,
        .byte_offset = static_cast<std::uint8_t>(integer(member(json, "byte_offset")))};
    if (member(json, "data") == true) give_memory(given);
    return given;
  }

  opkiln_value value(const Json& json) {
    opkiln_value given{text(member(json, 0)), static_cast<std::int32_t>(integer(member(json, 1)))};
    const Json& content = member(json, 2);
    if (content.is_null() || given.tag == OPKILN_VALUE_STREAM) return given;
    if (given.tag == OPKILN_VALUE_TENSOR) {
      given.as.tensor = kept(tensor(content));
    } else if (given.tag == OPKILN_VALUE_NUMBER && content.is_number()) {
      given.as.number = content;
    } else if (given.tag == OPKILN_VALUE_TEXT) {
      const std::string_view name = given.name != nullptr ? given.name : "";
      given.as.text = name == "path" || name == "artifact" ? no_file_.c_str() : text(content);
    } else if (given.tag == OPKILN_VALUE_DTYPE) {
      given.as.dtype = dtype(content);
    } else if (given.tag == OPKILN_VALUE_INTEGERS) {
      const auto items = array(content, integer);
      given.as.integers = kept(opkiln_integers{items.data(), content.size()});
    } else {
      given.as.integer = integer(content);
    }
    return given;
  }

  std::string no_file_ = scratch_path("none/none");
};

// ---- The calls ----

void judge_status(opkiln_status status) {
  if (status != OPKILN_OK) judge(static_cast<ErrorCode>(status), opkiln_last_error());
}

void expect_ok(opkiln_status status) {
  if (status != OPKILN_OK) throw Error(static_cast<ErrorCode>(status), opkiln_last_error());
}

bool is_costly(const opkiln_call* call) {
  bool costly = false;
  attempt([&] { costly = !is_small(Problem(capi::to_call(call))); });
  return costly;
}

void request(const char* name, const opkiln_call* call, std::span<const opkiln_value> options) {
  const std::string_view text = name != nullptr ? name : "";
  if (text == "profile" || text == "autotune" || (text == "check" && is_costly(call))) return;
  const char* answer = nullptr;
  expect_ok(opkiln_request(name, call, options.data(), options.size(), &answer));
  require(Json::accept(answer), answer);
}

void run_tensors(const opkiln_plan* plan, const opkiln_call& call, const opkiln_run_options* how) {
  static opkiln_program* program = nullptr;
  if (program == nullptr)
    opkiln_program_load(scratch_path("program").c_str(), nullptr, 0, &program);
  std::vector<opkiln_tensor> inputs;
  for (const auto values : {std::span(call.arguments, call.argument_count),
                            std::span(call.operands, call.operand_count)}) {
    for (const opkiln_value& value : values) {
      if (value.tag != OPKILN_VALUE_TENSOR || value.as.tensor == nullptr) continue;
      inputs.push_back(*value.as.tensor);
    }
  }
  judge_status(
      opkiln_plan_run(plan, inputs.data(), inputs.size(), call.outputs, call.output_count, how));
  judge_status(opkiln_program_run(program, inputs.data(), inputs.size(), call.outputs,
                                  call.output_count, how));
}

void run_c_abi(std::string_view input) {
  const Json json = Json::parse(input, nullptr, false);
  const ScopedOptions no_compiling({.jit = false});
  Structs structs;
  const opkiln_call* call = structs.call(member(json, "call"));
  const auto options = structs.values(member(json, "options"));
  if (json.contains("request")) return request(Structs::text(json["request"]), call, options);

  opkiln_plan* plan = nullptr;
  std::size_t size = 0;
  judge_status(opkiln_plan_create(call, options.data(), options.size(), &plan));
  const std::unique_ptr<opkiln_plan, void (*)(opkiln_plan*)> owner(plan, opkiln_plan_destroy);
  judge_status(opkiln_plan_describe(plan, nullptr, &size));
  const opkiln_call* then = structs.call(member(json, "then"));
  if (size > 1 << 24 || is_costly(call) || is_costly(then)) return;

  size -= std::min<std::size_t>(size, integer(member(json, "workspace_shortfall")));
  const auto struct_size = static_cast<std::uint8_t>(integer(member(json, "struct_size")));
  const auto* how =
      new (structs.memory.bytes(std::max<std::size_t>(struct_size, sizeof(opkiln_run_options))))
          opkiln_run_options{struct_size, nullptr, structs.memory.bytes(size), size};
  judge_status(opkiln_plan_initialize_workspace(plan, how));
  judge_status(opkiln_plan_run_call(plan, then, how));
  judge_status(opkiln_run(call, nullptr));
  if (then != nullptr) run_tensors(plan, *then, how);
  const opkiln_tensor* results = nullptr;
  std::size_t count = 0;
  expect_ok(opkiln_infer(call, &results, &count));
}

}  // namespace

std::vector<Fuzzer> c_abi_fuzzers() { return {{"c_abi", Syntax::json, c_abi_seeds, run_c_abi}}; }

}  // namespace opkiln::fuzz
