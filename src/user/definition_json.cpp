// Definitions to and from JSON, and their sources from files. docs/formats.md has the format.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "opkiln/internal/json.hpp"
#include "opkiln/internal/replacement.hpp"
#include "user/declaration.hpp"
#include "user/definitions.hpp"

namespace opkiln {
namespace {

constexpr int format_version = 2;
/// A definition with none of these stays at version 1, and so keeps its text and its tuning
/// results.
constexpr std::array keys_of_version_2{"cluster",  "resident_blocks", "estimate",
                                       "aligned",  "any_layout",      "scratch",
                                       "launches", "formula",         "declaration"};
// With these, all the definitions of an op fit in the line of a recorded call.
constexpr std::size_t max_bytes = std::size_t{512} << 10U;
constexpr std::size_t max_values = 1000;

Json json_of(const SourceFile& file) {
  const SourceFile stored = user::as_stored(file);
  return {{"name", stored.name}, {"text", stored.text}};
}

void put_once(Json& object, const std::string& key, Json value) {
  if (object.find(key) != nullptr) {
    fail(ErrorCode::invalid_argument, "the definition gives {} twice", quoted(key));
  }
  object[key] = std::move(value);
}

void put_rule(Json& object, const char* key, const Rule& rule) {
  if (!rule.text.empty()) object[key] = rule.text;
}

template <class Value>
void put_pairs(Json& object, const char* key,
               const std::vector<std::pair<std::string, Value>>& pairs) {
  for (const auto& [name, value] : pairs) put_once(object[key], name, Rule(value).text);
}

Json with_version(Json json) {
  const auto has = [&](const char* key) { return json.find(key) != nullptr; };
  if (std::ranges::any_of(keys_of_version_2, has)) json["version"] = format_version;
  return json;
}

Json json_of(const KernelDefinition& kernel) {
  Json json{{"version", 1},
            {"name", kernel.name},
            {"source", json_of(kernel.source)},
            {"threads", kernel.threads.text},
            {"grid", kernel.grid.text}};
  for (const SourceFile& header : kernel.headers) json["headers"].push_back(json_of(header));
  for (const Constant& constant : kernel.constants) {
    Json::List values;
    for (const Rule& rule : constant.values) values.emplace_back(rule.text);
    put_once(json["constants"], constant.name, values.size() == 1 ? values[0] : Json(values));
  }
  put_pairs(json, "tiles", kernel.tiles);
  for (const auto& [tensor, axis] : kernel.tiles) {
    if (axis.find(" by ") != std::string::npos) json["version"] = format_version;
  }
  for (const Rule& rule : kernel.requirements) json["requires"].push_back(rule.text);
  put_rule(json, "workspace", kernel.workspace);
  if (!kernel.handles.empty()) json["handles"] = Json::list(kernel.handles);
  if (kernel.cooperative) json["cooperative"] = true;
  if (kernel.portable) json["portable"] = true;
  if (kernel.batch_invariant) json["batch_invariant"] = true;
  if (!kernel.preferred) json["preferred"] = false;
  put_rule(json, "cluster", kernel.cluster);
  put_rule(json, "resident_blocks", kernel.resident_blocks);
  put_rule(json, "estimate", kernel.estimate);
  put_pairs(json, "aligned", kernel.aligned);
  if (kernel.any_layout) json["any_layout"] = true;
  put_pairs(json, "scratch", kernel.scratch);
  put_pairs(json, "launches", kernel.launches);
  return with_version(std::move(json));
}

Json parsed(std::string_view text) { return Json::parse(text, "the definition"); }

std::size_t count_values(const Json& json) {
  std::size_t count = 0;
  if (const auto* items = json.get_if<Json::List>()) {
    for (const Json& item : *items) count += count_values(item);
  } else if (const auto* members = json.get_if<Json::Object>()) {
    for (const Json::Member& member : *members) count += count_values(member.value);
  }
  return std::max<std::size_t>(count, 1);
}

void check_version(const JsonField& field) {
  const std::int64_t version = field.has("version") ? field["version"].integer() : 1;
  if (version >= 1 && version <= format_version) return;
  field["version"].refuse(fmt::format("1 or {}; a later one needs a newer opkiln", format_version));
}

/// The items of a list, or the one value that stands in for a list. None if the key is absent.
std::vector<JsonField> listed(const JsonField& owner, const std::string& key) {
  if (!owner.has(key)) return {};
  return owner[key].json().is<Json::List>() ? owner[key].items(max_values)
                                            : std::vector{owner[key]};
}

std::vector<std::string> keys_of(const JsonField& owner, const std::string& key) {
  return owner.has(key) ? owner[key].keys() : std::vector<std::string>();
}

Rule rule_from(const JsonField& field) {
  if (field.json().number()) return field.json().dump();
  if (field.json().is<bool>()) return field.flag() ? 1 : 0;
  if (!field.json().is<std::string>()) field.refuse("a number, or a rule as text");
  return field.text();
}

/// Several rules in a list become one with several results.
Rule rule_at(const JsonField& owner, const std::string& key) {
  std::vector<std::string> results;
  for (const JsonField& rule : listed(owner, key)) results.push_back(rule_from(rule).text);
  return join(results);
}

std::vector<std::pair<std::string, Rule>> rules_at(const JsonField& owner, const std::string& key) {
  std::vector<std::pair<std::string, Rule>> rules;
  for (const std::string& name : keys_of(owner, key)) {
    rules.emplace_back(name, rule_at(owner[key], name));
  }
  return rules;
}

SourceFile source_from(const JsonField& field) {
  if (field.json().is<std::string>()) return {.text = field.text()};
  field.allow_only({"name", "text"});
  return {field["name"].text(), field["text"].text()};
}

KernelDefinition kernel_from(const JsonField& field) {
  check_version(field);
  field.allow_only({"version",
                    "name",
                    "source",
                    "headers",
                    "constants",
                    "threads",
                    "grid",
                    "tiles",
                    "requires",
                    "workspace",
                    "handles",
                    "cooperative",
                    "portable",
                    "batch_invariant",
                    "preferred",
                    "cluster",
                    "resident_blocks",
                    "estimate",
                    "aligned",
                    "any_layout",
                    "scratch",
                    "launches"});
  KernelDefinition kernel{.source = source_from(field["source"]),
                          .threads = rule_from(field["threads"])};
  if (field.has("name")) kernel.name = field["name"].text();
  kernel.grid = rule_at(field, "grid");
  for (const JsonField& header : listed(field, "headers")) {
    SourceFile file = source_from(header);
    if (file.name == kernel.source.name ||
        std::ranges::count(kernel.headers, file.name, &SourceFile::name) > 0) {
      fail(ErrorCode::invalid_argument, "two sources are named {}", quoted(file.name));
    }
    kernel.headers.push_back(std::move(file));
  }
  for (const std::string& name : keys_of(field, "constants")) {
    Constant& constant = kernel.constants.emplace_back(Constant{.name = name});
    for (const JsonField& value : listed(field["constants"], name)) {
      constant.values.push_back(rule_from(value));
    }
  }
  for (const std::string& tensor : keys_of(field, "tiles")) {
    kernel.tiles.emplace_back(tensor, field["tiles"][tensor].text());
  }
  for (const JsonField& rule : listed(field, "requires"))
    kernel.requirements.push_back(rule_from(rule));
  kernel.workspace = rule_at(field, "workspace");
  kernel.cluster = rule_at(field, "cluster");
  kernel.resident_blocks = rule_at(field, "resident_blocks");
  kernel.estimate = rule_at(field, "estimate");
  kernel.aligned = rules_at(field, "aligned");
  kernel.launches = rules_at(field, "launches");
  for (const auto& [name, rule] : rules_at(field, "scratch")) {
    kernel.scratch.emplace_back(name, rule.text);
  }
  kernel.any_layout = field.has("any_layout") && field["any_layout"].flag();
  for (const JsonField& option : listed(field, "handles"))
    kernel.handles.emplace_back(option.text());
  kernel.cooperative = field.has("cooperative") && field["cooperative"].flag();
  kernel.portable = field.has("portable") && field["portable"].flag();
  kernel.batch_invariant = field.has("batch_invariant") && field["batch_invariant"].flag();
  kernel.preferred = !field.has("preferred") || field["preferred"].flag();
  return kernel;
}

}  // namespace

SourceFile read_source(const std::string& path) {
  std::string text = read_file(path, max_bytes);
  if (text.size() > max_bytes) {
    fail(ErrorCode::invalid_argument, "{} is past the limit of {} bytes", path, max_bytes);
  }
  return {path.substr(path.rfind('/') + 1), std::move(text)};
}

KernelDefinition parse_kernel_definition(std::string_view json) {
  return kernel_from(JsonField(parsed(json), "the kernel"));
}

OpDefinition parse_op_definition(std::string_view json) {
  const Json whole = parsed(json);
  const JsonField field(whole, "the definition");
  check_version(field);
  field.allow_only({"version", "signature", "static", "derived", "kernel", "flops", "slack",
                    "workloads", "doc", "formula", "declaration", "files"});
  OpDefinition op;
  if (field.has("declaration")) op.declaration = field["declaration"].text();
  if (op.declaration.empty() || field.has("signature")) op.signature = field["signature"].text();
  for (const JsonField& file : listed(field, "files")) op.files.push_back(source_from(file));
  if (field.has("formula")) {
    const JsonField formula = field["formula"];
    formula.allow_only({"source", "tasks", "team", "state"});
    op.formula = {source_from(formula["source"]), rule_at(formula, "tasks"),
                  rule_at(formula, "team"), rule_at(formula, "state")};
    if (formula["source"].json().is<std::string>()) op.formula->source.name = "formula.cuh";
  }
  for (const JsonField& axis : listed(field, "static")) op.static_axes.emplace_back(axis.text());
  op.derived_axes = rules_at(field, "derived");
  if (field.has("kernel")) op.kernel = kernel_from(field["kernel"]);
  op.flops = rule_at(field, "flops");
  if (field.has("slack")) op.slack = field["slack"].number();
  if (!std::isfinite(op.slack) || op.slack < 0) field["slack"].refuse("a number, 0 or more");
  for (const std::string& name : keys_of(field, "workloads")) {
    auto& values = op.workloads.emplace_back().second;
    op.workloads.back().first = name;
    for (const std::string& key : keys_of(field["workloads"], name)) {
      const JsonField value = field["workloads"][name][key];
      values.emplace_back(key, value.json().is<bool>() ? int{value.flag()} : value.integer());
    }
  }
  if (field.has("doc")) op.doc = field["doc"].text();
  return op;
}

namespace user {

std::string to_json(const KernelDefinition& definition) { return json_of(definition).dump(); }

std::string to_json(const OpDefinition& definition) {
  Json json{{"version", 1}, {"signature", definition.signature}};
  if (!definition.static_axes.empty()) json["static"] = Json::list(definition.static_axes);
  put_pairs(json, "derived", definition.derived_axes);
  if (definition.kernel) json["kernel"] = json_of(*definition.kernel);
  put_rule(json, "flops", definition.flops);
  if (definition.slack != Tolerance{}.slack) json["slack"] = definition.slack;
  for (const auto& [name, values] : definition.workloads) {
    Json sizes = Json::Object();
    for (const auto& [key, value] : values) put_once(sizes, key, value);
    put_once(json["workloads"], name, std::move(sizes));
  }
  if (!definition.doc.empty()) json["doc"] = definition.doc;
  if (const auto& formula = definition.formula) {
    json["formula"]["source"] = json_of(formula->source);
    put_rule(json["formula"], "tasks", formula->tasks);
    put_rule(json["formula"], "team", formula->team);
    put_rule(json["formula"], "state", formula->state);
  }
  if (!definition.declaration.empty()) {
    json["declaration"] = as_stored({"the declaration", definition.declaration}).text;
  }
  for (const SourceFile& file : definition.files) json["files"].push_back(json_of(file));
  return with_version(std::move(json)).dump();
}

void check_total_size(const Op& op, const std::vector<std::string>& definitions) {
  std::size_t bytes = 0;
  std::size_t values = 0;
  for (const std::string& definition : definitions) {
    bytes += definition.size();
    values += count_values(parsed(definition));
  }
  if (bytes <= max_bytes && values <= max_values) return;
  op.refuse(fmt::format("its definitions have {} bytes and {} values, past the limit of {} and {}",
                        bytes, values, max_bytes, max_values));
}

}  // namespace user
}  // namespace opkiln
