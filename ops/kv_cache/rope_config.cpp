// Reads a model's rope from the JSON of a Hugging Face config, as transformers does.
#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <string>

#include "core/text.hpp"
#include "opkiln/internal/json.hpp"
#include "opkiln/rope.hpp"
#include "ops/kv_cache/refuse.hpp"

namespace opkiln {
namespace {

using kv_cache::refuse;
using Type = RopeScaling::Type;
using Names = std::initializer_list<std::string_view>;

/// So that a config cannot ask for a table of any size.
constexpr std::int64_t max_count = 1 << 20;
constexpr std::string_view original_context = "original_max_position_embeddings";

/// The first of the keys that is there, and not null.
std::optional<JsonField> find(const Json& object, Names keys) {
  for (const std::string_view key : keys) {
    const Json* value = object.find(key);
    if (value == nullptr || value->is_null()) continue;
    return JsonField(*value, fmt::format("[rope_table] {}", key));
  }
  return std::nullopt;
}

std::optional<double> find_number(const Json& object, std::string_view key) {
  const auto field = find(object, {key});
  return field ? std::optional(field->number()) : std::nullopt;
}

const Json& object_in(const JsonField& field) {
  if (!field.json().is<Json::Object>()) field.refuse("an object");
  return field.json();
}

/// The keys, if these are rope parameters for each kind of layer.
std::vector<std::string> layer_types_in(const Json& parameters) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : *parameters.get_if<Json::Object>()) {
    if (value.is<Json::Object>()) keys.push_back(key);
  }
  return keys;
}

// ---- A scaling ----

Type type_of(const Json& parameters) {
  // Older configs say mrope, su and xdrope.
  constexpr std::pair<std::string_view, Type> types[] = {{"default", Type::none},
                                                         {"linear", Type::linear},
                                                         {"llama3", Type::llama3},
                                                         {"yarn", Type::yarn},
                                                         {"dynamic", Type::dynamic},
                                                         {"longrope", Type::longrope},
                                                         {"proportional", Type::proportional},
                                                         {"axial", Type::axial},
                                                         {"mrope", Type::none},
                                                         {"su", Type::longrope},
                                                         {"xdrope", Type::dynamic}};
  const auto name = find(parameters, {"rope_type", "type"});
  if (!name) {
    if (const auto keys = layer_types_in(parameters); !keys.empty()) {
      refuse("scaling has an entry for each kind of layer, such as {:.80}: pass one", keys[0]);
    }
    if (find(parameters, {"factor"})) refuse("scaling has a factor, but no rope_type");
    return Type::none;
  }
  // The first Phi-3 configs say yarn for longrope.
  if (name->text() == "yarn" && find(parameters, {"long_factor"})) return Type::longrope;
  std::vector<std::string> known;
  for (const auto& [spelling, type] : types) {
    if (spelling == name->text()) return type;
    known.emplace_back(spelling);
  }
  refuse<ErrorCode::unsupported>("rope_type is {}, expected {}", name->json().shown(),
                                 one_of(known));
}

RopeScaling scaling_of(const Json& parameters) {
  const auto given = [&](std::string_view key) { return find_number(parameters, key); };
  const auto required = [&](std::string_view key) {
    const auto field = find(parameters, {key});
    if (!field) refuse("scaling has no {}, which its type needs", key);
    return *field;
  };
  const auto numbers = [&](std::string_view key) {
    std::vector<double> values;
    for (const JsonField& item : required(key).items()) values.push_back(item.number());
    return values;
  };
  RopeScaling scaling{.type = type_of(parameters), .rope_theta = given("rope_theta")};
  const auto read_contexts = [&] {
    const auto longest = given("max_position_embeddings");
    scaling.original_max_position_embeddings = required(original_context).number();
    scaling.attention_factor = given("attention_factor");
    scaling.factor = longest && !given("factor")
                         ? *longest / scaling.original_max_position_embeddings
                         : required("factor").number();
  };
  switch (scaling.type) {
    case Type::none:
    case Type::axial:
      break;
    case Type::llama3:
      scaling.original_max_position_embeddings = required(original_context).number();
      scaling.low_freq_factor = required("low_freq_factor").number();
      scaling.high_freq_factor = required("high_freq_factor").number();
      [[fallthrough]];
    case Type::linear:
      scaling.factor = required("factor").number();
      break;
    case Type::yarn:
      read_contexts();
      // Configs write 0 for a beta that they leave at its default.
      if (const double beta = given("beta_fast").value_or(0); beta != 0) scaling.beta_fast = beta;
      if (const double beta = given("beta_slow").value_or(0); beta != 0) scaling.beta_slow = beta;
      scaling.mscale = given("mscale").value_or(0);
      scaling.mscale_all_dim = given("mscale_all_dim").value_or(0);
      if (const auto truncate = find(parameters, {"truncate"})) scaling.truncate = truncate->flag();
      break;
    case Type::dynamic:
      scaling.alpha = given("alpha");
      if (scaling.alpha) break;
      scaling.factor = required("factor").number();
      scaling.max_position_embeddings = required("max_position_embeddings").number();
      break;
    case Type::longrope:
      scaling.short_factor = numbers("short_factor");
      scaling.long_factor = numbers("long_factor");
      read_contexts();
      // PhiMoE has its attention factor under these names.
      if (given("long_mscale") != given("short_mscale")) {
        refuse<ErrorCode::unsupported>("long_mscale and short_mscale differ, expected one value");
      }
      if (const auto mscale = given("long_mscale")) scaling.attention_factor = mscale;
      break;
    case Type::proportional:
      scaling.factor = given("factor").value_or(1);
      scaling.partial_rotary_factor = given("partial_rotary_factor").value_or(1);
  }
  return scaling;
}

// ---- A whole config ----

/// One kind of layer of a model.
class Layer {
 public:
  Layer(std::string_view json, std::string_view type)
      : model_(Json::parse(json, "[rope_table] config")), type_(type) {
    object_in(JsonField(model_, "[rope_table] config"));
    while (const auto inner =
               find(model_, {"thinker_config", "text_config", "llm_config", "language_config"})) {
      model_ = object_in(*inner);
    }
    choose_parameters();
    inherit("rope_theta", {"rope_theta", "rotary_emb_base"});
    inherit("partial_rotary_factor", {"partial_rotary_factor", "rotary_pct", "rope_pct"});
    inherit("max_position_embeddings", {"max_position_embeddings"});
    inherit(original_context, {"max_position_embeddings"});
    // Each model has defaults of its own, which a file may leave out.
    if (!find(parameters_, {"rope_theta"})) {
      refuse("config has no rope_theta: add it, or pass the config as transformers loads it");
    }
  }

  [[nodiscard]] RopeConfig rope() const {
    const RopeScaling scaling = scaling_of(parameters_);
    const bool has_own_axes = is_one_of({"edgetam", "gemma4", "inkling", "kimi", "minimax",
                                         "pixtral", "sam2", "sam3_tracker", "step3"});
    if ((scaling.type == Type::axial && has_own_axes) || is_one_of({"dinov3", "eomt", "sapiens"})) {
      refuse<ErrorCode::unsupported>("the axial rope of {:.80} has a layout of its own", name());
    }
    const std::int64_t width = scaling.type == Type::proportional ? head_width() : turned_width();
    if (width % 2 != 0)
      refuse("config turns {} features of a head, expected an even number", width);
    return {width, scaling};
  }

  [[nodiscard]] std::vector<std::int32_t> pair_axes() const {
    const RopeConfig config = rope();
    const std::int64_t pairs = config.width / 2;
    const auto field = find(parameters_, {"mrope_section", "xdrope_section"});
    if (config.scaling.type == Type::axial) return chunked({pairs / 2, pairs - (pairs / 2)});
    if (!field) return {};
    std::vector<std::int64_t> sections;
    for (const JsonField& item : field->items()) sections.push_back(item.integer(0, max_count));
    if (std::reduce(sections.begin(), sections.end()) != pairs) {
      field->refuse(fmt::format("a sum of {}, the pairs that turn", pairs));
    }
    // In transformers the model decides the order, so a config need not give it.
    if (is_one_of({"cohere_compass", "cosmos3", "hy_v4", "qwen3", "qwen4"})) {
      return interleaved(sections);
    }
    if (is_one_of({"glm", "paddleocr", "qwen2"})) return chunked(sections);
    const auto flag = find(parameters_, {"mrope_interleaved"});
    if (!flag && !name().empty()) {
      refuse<ErrorCode::unsupported>(
          "the order of {:.80}'s mrope_section is not known: give mrope_interleaved, or pair_axes "
          "of your own",
          name());
    }
    return flag && flag->flag() ? interleaved(sections) : chunked(sections);
  }

 private:
  static std::vector<std::int32_t> chunked(const std::vector<std::int64_t>& sections) {
    std::vector<std::int32_t> axes;
    for (std::int32_t axis = 0; const std::int64_t count : sections) {
      axes.insert(axes.end(), static_cast<std::size_t>(count), axis++);
    }
    return axes;
  }

  /// The axes take turns, and the first stands in for one whose section is used up.
  static std::vector<std::int32_t> interleaved(const std::vector<std::int64_t>& sections) {
    std::vector<std::int32_t> axes(std::reduce(sections.begin(), sections.end()));
    for (std::size_t pair = 0; pair < axes.size(); ++pair) {
      const std::size_t axis = pair % sections.size();
      if (std::cmp_less(pair / sections.size(), sections[axis])) {
        axes[pair] = static_cast<std::int32_t>(axis);
      }
    }
    return axes;
  }

  [[nodiscard]] std::string name() const {
    const auto field = find(model_, {"model_type"});
    return field ? field->text() : "";
  }

  [[nodiscard]] bool is_one_of(Names families) const {
    return std::ranges::any_of(families, [&](auto family) { return name().starts_with(family); });
  }

  void choose_parameters() {
    for (const std::string_view key : {"rope_parameters", "rope_scaling"}) {
      const auto field = find(model_, {key});
      const bool replaces = field && !object_in(*field).get_if<Json::Object>()->empty();
      if (replaces && layer_types_in(parameters_).empty()) parameters_ = field->json();
    }
    if (layer_types_in(parameters_).empty()) read_older_fields();
    const std::vector<std::string> types = layer_types_in(parameters_);
    if (types.empty()) return require_one_base();
    if (std::ranges::count(types, type_) == 0) {
      refuse("layer_type is {}, expected {:.200}", type_.empty() ? "missing" : quoted(type_),
             one_of(types));
    }
    parameters_ = *parameters_.find(type_);
  }

  /// What older files keep outside the parameters.
  void read_older_fields() {
    // Phi-3's own wins.
    if (const auto context = find(model_, {original_context})) {
      parameters_[original_context] = context->json();
    }
    // Gemma 3 and OLMo 3 do not scale their sliding layers.
    const auto local_base = find(model_, {"rope_local_base_freq"});
    if (local_base || is_one_of({"olmo3"})) {
      const Json sliding = {{"rope_theta", local_base ? local_base->json() : Json()}};
      parameters_ = {{"full_attention", parameters_}, {"sliding_attention", sliding}};
    }
  }

  /// A field such as layer_rope_theta may only repeat the base, or have 0 for a layer with no rope.
  void require_one_base() const {
    auto base = find_number(parameters_, "rope_theta");
    if (!base) base = find_number(model_, "rope_theta");
    const auto differs = [&](const Json& each) {
      return each.number().value_or(0) != 0 && each.number() != base;
    };
    for (const auto& [key, value] : *model_.get_if<Json::Object>()) {
      const auto* list = value.get_if<Json::List>();
      if (!key.ends_with("_rope_theta")) continue;
      if (list != nullptr ? std::ranges::none_of(*list, differs) : !differs(value)) continue;
      refuse<ErrorCode::unsupported>(
          "config has a {:.80} for some layers: pass a layer's width, base and scaling instead",
          key);
    }
  }

  void inherit(std::string_view key, Names from) {
    const auto field = find(model_, from);
    if (field && !find(parameters_, {key})) parameters_[key] = field->json();
  }

  /// Where one kind of layer has heads of its own, as in Gemma 4.
  [[nodiscard]] std::optional<JsonField> own_head_width() const {
    const auto overrides = find(model_, {"per_layer_config"});
    const auto layer_types = find(model_, {"layer_types"});
    if (overrides && layer_types) {
      const std::vector<std::string> types = layer_types->texts();
      for (const auto& [layer, fields] : *object_in(*overrides).get_if<Json::Object>()) {
        const std::size_t index = std::strtoul(layer.c_str(), nullptr, 10);
        if (index < types.size() && types[index] == type_) return find(fields, {"head_dim"});
      }
    }
    return type_ == "full_attention" ? find(model_, {"global_head_dim"}) : std::nullopt;
  }

  [[nodiscard]] std::int64_t head_width() const {
    auto width = own_head_width();
    if (!width) width = find(model_, {"head_dim", "attention_head_dim", "kv_channels"});
    if (width) return width->integer(0, max_count);
    const auto hidden = find(model_, {"embed_dim", "hidden_size", "n_embd", "d_model"});
    const auto heads = find(model_, {"num_attention_heads", "num_heads", "n_head", "n_heads"});
    if (!hidden || !heads)
      refuse("config has no head_dim, nor hidden_size and num_attention_heads");
    return hidden->integer(0, max_count) / heads->integer(1, max_count);
  }

  [[nodiscard]] std::int64_t turned_width() const {
    const auto width = find(model_, {"qk_rope_head_dim", "rotary_dim"});
    if (width) return width->integer(0, max_count);
    const double share = find_number(parameters_, "partial_rotary_factor").value_or(1);
    if (share < 0 || share > 1) refuse("partial_rotary_factor is {}, expected 0 to 1", share);
    return static_cast<std::int64_t>(static_cast<double>(head_width()) * share);
  }

  Json model_;
  std::string_view type_;
  Json parameters_ = Json::Object();
};

}  // namespace

RopeScaling parse_rope_scaling(std::string_view json) {
  const Json parameters = Json::parse(json, "[rope_table] scaling");
  if (parameters.is_null()) return {};
  if (!parameters.is<Json::Object>()) {
    refuse("scaling is {:.80}, expected a JSON object or null", json);
  }
  return scaling_of(parameters);
}

RopeConfig parse_rope_config(std::string_view json, std::string_view layer_type) {
  return Layer(json, layer_type).rope();
}

std::vector<std::int32_t> rope_pair_axes(std::string_view json, std::string_view layer_type) {
  return Layer(json, layer_type).pair_axes();
}

}  // namespace opkiln
