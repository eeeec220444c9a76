#include "folder.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>
#include <opkiln/error.hpp>
#include <set>

namespace llama {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

// Generous, and small enough that no product of sizes overflows.
constexpr std::size_t most_json_bytes = 16 << 20;
constexpr int most_json_depth = 32;
constexpr std::size_t most_list_items = 1024;
constexpr std::size_t most_name_bytes = 255;
constexpr i64 most_layers = 1024;
constexpr i64 most_heads = 1024;
constexpr i64 most_head_dim = 1024;
constexpr i64 most_experts = 1024;
constexpr i64 most_width = i64{1} << 20;
constexpr i64 most_vocab = i64{1} << 24;

struct MappedFile {
  explicit MappedFile(const fs::path& path) {
    if (!fs::exists(path)) fail("{} is missing", path.string());
    if (!fs::is_regular_file(path)) fail("{} is not a file", path.string());
    const std::size_t size = fs::file_size(path);
    if (size == 0) fail("{} is empty", path.string());
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    void* start = file < 0 ? MAP_FAILED : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
    const int cause = errno;
    if (file >= 0) close(file);
    if (start == MAP_FAILED) fail("cannot read {}: {}", path.string(), std::strerror(cause));
    mapping.reset(static_cast<char*>(start), [size](char* held) { munmap(held, size); });
    bytes = {mapping.get(), size};
  }

  std::shared_ptr<const char> mapping;
  std::string_view bytes;
};

/// Asked before parsing, since each level takes a hundred times its byte, and later a stack frame.
/// The parser's callback would do, but makes it quadratic in the members of an object.
bool is_shallow(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size() && depth <= most_json_depth; ++at) {
    const char c = text[at];
    if (c == '\\') ++at;
    if (c == '"') in_string = !in_string;
    if (!in_string && (c == '[' || c == '{')) ++depth;
    if (!in_string && (c == ']' || c == '}')) --depth;
  }
  return depth <= most_json_depth;
}

/// The parser itself skips a UTF-8 byte order mark and carriage returns.
json parse(std::string_view text, const std::string& name) {
  if (text.size() > most_json_bytes) {
    fail("{} has {} bytes, expected at most {}", name, text.size(), most_json_bytes);
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail("{} is in UTF-16, expected UTF-8", name);
  }
  if (!is_shallow(text)) fail("{} is nested more than {} deep", name, most_json_depth);
  try {
    return json::parse(text);
  } catch (const json::exception& error) {
    fail("{} is not valid JSON: {:.200}", name, error.what());
  }
}

json read_json(const fs::path& path) { return parse(MappedFile(path).bytes, path.string()); }

/// A JSON value that knows where it is, so that its errors can say so. Null counts as absent.
class Field {
 public:
  Field(const json& value, std::string name) : value_(&value), name_(std::move(name)) {}

  [[nodiscard]] const std::string& name() const { return name_; }
  explicit operator bool() const { return !value_->is_null(); }
  Field operator[](const std::string& key) const {
    static const json absent;
    const auto found = object().find(key);
    return {found == object().end() ? absent : *found, fmt::format("{}: {:.200}", name_, key)};
  }
  [[nodiscard]] Field or_else(const Field& other) const { return *this || !other ? *this : other; }

  [[nodiscard]] const json& object() const { return checked(value_->is_object(), "an object"); }
  [[nodiscard]] bool is_list() const { return value_->is_array(); }
  [[nodiscard]] std::vector<Field> list() const {
    if (is_list() && value_->size() > most_list_items) {
      refuse(fmt::format("at most {} items", most_list_items));
    }
    std::vector<Field> items;
    for (const json& item : checked(is_list(), "a list")) {
      items.emplace_back(item, fmt::format("{}[{}]", name_, items.size()));
    }
    return items;
  }
  [[nodiscard]] std::string text() const { return checked(value_->is_string(), "a string"); }
  [[nodiscard]] bool flag(bool usual = false) const {
    return *this ? checked(value_->is_boolean(), "true or false").get<bool>() : usual;
  }
  [[nodiscard]] double positive() const {
    return checked(value_->is_number() && value_->get<double>() > 0, "a number above 0");
  }
  [[nodiscard]] double positive_or(double usual) const { return *this ? positive() : usual; }
  [[nodiscard]] i64 whole(i64 least, i64 most = std::numeric_limits<i64>::max()) const {
    const i64 number = value_->is_number_unsigned() ? value_->get<i64>() : -1;
    if (number < least || number > most) {
      refuse(fmt::format("a whole number from {} to {}", least, most));
    }
    return number;
  }
  [[nodiscard]] i64 size_or(i64 usual, i64 most) const { return *this ? whole(1, most) : usual; }

  [[noreturn]] void refuse(std::string_view expected) const {
    const std::string found = !*this                ? "missing"
                              : is_list()           ? fmt::format("a list of {}", value_->size())
                              : value_->is_object() ? "an object"
                                                    : value_->dump();
    fail("{} is {:.100}, expected {}", name_, found, expected);
  }

 private:
  [[nodiscard]] const json& checked(bool ok, std::string_view expected) const {
    if (!ok) refuse(expected);
    return *value_;
  }

  const json* value_;
  std::string name_;
};

/// Newer files keep everything in rope_parameters, and older ones split it.
opkiln::RopeScaling read_rope(const Field& root, const Config& config) {
  const Field older = root["rope_scaling"];
  const Field given = older && !older.object().empty() ? older : root["rope_parameters"];
  json merged = given ? given.object() : json::object();
  merged.emplace("rope_theta", root["rope_theta"].positive_or(opkiln::default_rope_base));
  constexpr const char* original = "original_max_position_embeddings";
  if (root[original]) merged[original] = root[original].whole(1);  // The top level's wins.
  merged.emplace(original, config.max_positions);
  for (const Field& holder : {root, given ? given : root}) {
    const Field share = holder["partial_rotary_factor"];
    if (share.positive_or(1) != 1) share.refuse("1");
  }
  try {
    opkiln::RopeScaling scaling = opkiln::parse_rope_scaling(merged.dump());
    // Of the later types, some change as a sequence grows, which one table cannot follow.
    if (scaling.type > opkiln::RopeScaling::Type::yarn) {
      fail("{}: rope_type is not default, linear, llama3 or yarn", root.name());
    }
    // An empty table checks the values before any weight is loaded.
    opkiln::rope_table(0, config.head_dim, opkiln::default_rope_base, scaling);
    return scaling;
  } catch (const opkiln::Error& error) {
    fail("{}: {:.200}", root.name(), error.what());
  }
}

/// Qwen's. Newer files list each layer's kind, and older ones name the first that slides.
std::vector<std::optional<i64>> read_windows(const Field& root, i64 layers) {
  std::vector<std::optional<i64>> windows(layers);
  const Field kinds = root["layer_types"];
  if (kinds) {
    const std::vector<Field> listed = kinds.list();
    if (std::ssize(listed) != layers) kinds.refuse(fmt::format("{}, one for each layer", layers));
    for (i64 layer = 0; layer < layers; ++layer) {
      if (listed[layer].text() == "sliding_attention") {
        windows[layer] = root["sliding_window"].whole(1, most_positions);
      } else if (listed[layer].text() != "full_attention") {
        listed[layer].refuse("full_attention or sliding_attention");
      }
    }
  } else if (root["use_sliding_window"].flag() && root["sliding_window"]) {
    for (i64 layer = root["max_window_layers"].whole(0); layer < layers; ++layer) {
      windows[layer] = root["sliding_window"].whole(1, most_positions);
    }
  }
  return windows;
}

std::vector<i64> read_ids(const Field& ids) {
  if (!ids) return {};
  std::vector<i64> numbers;
  for (const Field& id : ids.is_list() ? ids.list() : std::vector{ids}) {
    numbers.push_back(id.whole(0));
  }
  return numbers;
}

/// Qwen3-MoE's. Every decoder_sparse_step-th layer has experts, unless mlp_only_layers lists it.
void read_experts(const Field& root, Config& config) {
  config.experts = root["num_experts"].or_else(root["num_local_experts"]).whole(0, most_experts);
  if (config.experts == 0) return;
  config.top_k = root["num_experts_per_tok"].whole(1, config.experts);
  config.expert_ffn = root["moe_intermediate_size"].whole(1, most_width);
  config.renormalize = root["norm_topk_prob"].flag();
  const i64 step = root["decoder_sparse_step"].size_or(1, most_layers);
  const std::vector<i64> dense = read_ids(root["mlp_only_layers"]);
  for (i64 layer = 0; layer < config.layers; ++layer) {
    config.sparse[layer] = (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0;
  }
}

/// The model_type.
std::string read_family(const Field& root) {
  const std::map<std::string, std::string> architectures{{"llama", "LlamaForCausalLM"},
                                                         {"qwen2", "Qwen2ForCausalLM"},
                                                         {"qwen3", "Qwen3ForCausalLM"},
                                                         {"qwen3_moe", "Qwen3MoeForCausalLM"}};
  const auto known = architectures.find(root["model_type"].text());
  if (known == architectures.end()) root["model_type"].refuse("llama, qwen2, qwen3 or qwen3_moe");
  if (const Field named = root["architectures"]) {
    for (const Field& name : named.list()) {
      if (name.text() != known->second) name.refuse(known->second);
    }
  }
  if (const Field scheme = root["quantization_config"]) {
    scheme.refuse(
        "none: quantised models are not supported, but --quantize makes one from 16 bits");
  }
  if (const Field act = root["hidden_act"]; act && act.text() != "silu") act.refuse("silu");
  if (!root["is_causal"].flag(true)) root["is_causal"].refuse("true");
  return known->first;
}

/// What transformers takes for a field that is absent, where that differs from a null one.
void add_defaults(json& document, std::string_view family) {
  if (family == "llama") {
    document.emplace("eos_token_id", 2U);
    return;
  }
  document.emplace("sliding_window", 4096U);
  document.emplace("max_window_layers", 28U);
  document.emplace("num_key_value_heads", family == "qwen3_moe" ? 4U : 32U);
}

/// One tensor of a safetensors header, whose offsets count from the start of `data`.
Checkpoint::Entry read_entry(const Field& tensor, std::string_view data, const std::string& name,
                             const std::string& file) {
  const std::map<std::string, DType> dtypes{
      {"BF16", DType::bfloat16}, {"F16", DType::float16}, {"F32", DType::float32}};
  const auto dtype = dtypes.find(tensor["dtype"].text());
  if (dtype == dtypes.end()) tensor["dtype"].refuse("BF16, F16 or F32");
  Checkpoint::Entry entry{.file = file, .dtype = dtype->second};

  const std::vector<Field> sizes = tensor["shape"].list();
  if (sizes.size() > 3) tensor["shape"].refuse("at most 3 axes");
  i64 bytes = size_of(entry.dtype);
  for (const Field& size : sizes) {
    entry.shape.push_back(
        size.whole(0, sizes.size() == 3 && entry.shape.empty() ? most_experts : most_vocab));
    bytes *= size.whole(0);
  }

  const std::vector<Field> offsets = tensor["data_offsets"].list();
  if (offsets.size() != 2) tensor["data_offsets"].refuse("a start and an end");
  const i64 begin = offsets[0].whole(0);
  const i64 end = offsets[1].whole(begin);
  if (end - begin != bytes) {
    fail("{}: {} has {} bytes between its data_offsets, but its shape {} needs {}", file, name,
         end - begin, to_string(entry.shape), bytes);
  }
  if (end > std::ssize(data)) {
    fail("{} is truncated: {} ends at byte {} of the data, and there are {}", file, name, end,
         data.size());
  }
  entry.bytes = data.substr(begin, bytes);
  return entry;
}

}  // namespace

Config read_config(const fs::path& path) {
  const bool is_folder = fs::is_directory(path);
  const fs::path file = is_folder ? path / "config.json" : path;
  json document = read_json(file);
  const Field root(document, file.string());
  const std::string family = read_family(root);
  add_defaults(document, family);

  Config config{.vocab = root["vocab_size"].whole(1, most_vocab),
                .hidden = root["hidden_size"].whole(1, most_width),
                .ffn = root["intermediate_size"].whole(1, most_width),
                .layers = root["num_hidden_layers"].whole(1, most_layers),
                .heads = root["num_attention_heads"].whole(1, most_heads),
                .max_positions = root["max_position_embeddings"].whole(1),
                .eps = root["rms_norm_eps"].positive_or(1e-6),
                .tied = root["tie_word_embeddings"].flag(),
                .qkv_bias = family == "qwen2" || root["attention_bias"].flag(),
                .output_bias = family != "qwen2" && root["attention_bias"].flag(),
                .mlp_bias = family == "llama" && root["mlp_bias"].flag(),
                .head_norms = family.starts_with("qwen3"),
                .eos = read_ids(root["eos_token_id"])};
  config.kv_heads = root["num_key_value_heads"].size_or(config.heads, most_heads);
  if (config.heads % config.kv_heads != 0) {
    root["num_key_value_heads"].refuse(fmt::format("a divisor of the {} heads", config.heads));
  }
  config.head_dim = root["head_dim"].size_or(family == "qwen3" ? 128 : config.hidden / config.heads,
                                             most_head_dim);
  if (config.head_dim == 0 || config.head_dim > most_head_dim || config.head_dim % 2 != 0) {
    fail("{}: head_dim is {}, expected an even number from 2 to {}", file.string(), config.head_dim,
         most_head_dim);
  }
  config.windows.resize(config.layers);
  config.sparse.resize(config.layers);
  if (family == "qwen3_moe") {
    read_experts(root, config);
    if (root["use_sliding_window"].flag() && root["sliding_window"]) {
      config.windows.assign(config.layers, root["sliding_window"].whole(1, most_positions));
    }
  } else if (family != "llama") {
    config.windows = read_windows(root, config.layers);
  }
  config.rope = read_rope(root, config);
  // A config may gain a scaling and keep its old max_position_embeddings.
  const double scaled = config.rope.factor * config.rope.original_max_position_embeddings;
  if (config.rope.type == opkiln::RopeScaling::Type::yarn) {
    config.max_positions =
        std::max(config.max_positions, static_cast<i64>(std::min<double>(scaled, most_positions)));
  }

  if (const Field named = root["dtype"].or_else(root["torch_dtype"])) {
    for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
      if (named.text() == to_string(dtype)) config.dtype = dtype;
    }
    if (!config.dtype) named.refuse("bfloat16, float16 or float32");
  }
  if (const fs::path extra = path / "generation_config.json"; is_folder && fs::exists(extra)) {
    const json settings = read_json(extra);
    const Field eos = Field(settings, extra.string())["eos_token_id"];
    if (eos) config.eos = read_ids(eos);
  }
  return config;
}

Checkpoint::Checkpoint(const fs::path& folder) {
  const fs::path single = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
  if (!fs::is_directory(folder)) {
    fail("{} is not a folder; to run a bare config, add --random", folder.string());
  }
  if (fs::exists(single)) {
    add_file(single);
    return;
  }
  if (!fs::exists(index)) {
    fail("{} has neither model.safetensors nor model.safetensors.index.json", folder.string());
  }
  const json document = read_json(index);
  const Field places = Field(document, index.string())["weight_map"];
  std::set<fs::path> shards;
  for (const auto& item : places.object().items()) {
    const fs::path shard = places[item.key()].text();
    if (shard != shard.filename() || shard.native().size() > most_name_bytes)
      places[item.key()].refuse("the name of a file in this folder");
    shards.insert(shard);
  }
  for (const fs::path& shard : shards) add_file(folder / shard);
}

void Checkpoint::add_file(const fs::path& path) {
  const std::string file = path.string();
  const MappedFile mapped(path);
  mappings_.push_back(mapped.mapping);
  std::string_view rest = mapped.bytes;
  if (rest.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the weights: run git lfs pull", file);
  }
  std::uint64_t header_size = 0;
  if (rest.size() < sizeof(header_size)) fail("{} is truncated: it has no header", file);
  std::memcpy(&header_size, rest.data(), sizeof(header_size));
  rest.remove_prefix(sizeof(header_size));
  if (header_size > rest.size()) {
    fail("{} is truncated or is not a safetensors file: its header claims {} bytes, and {} follow",
         file, header_size, rest.size());
  }
  const json document = parse(rest.substr(0, header_size), "the header of " + file);
  rest.remove_prefix(header_size);

  const Field header(document, file);
  std::map<std::pair<const char*, std::size_t>, std::string> by_place;
  for (const auto& item : header.object().items()) {
    const std::string& name = item.key();
    if (name == "__metadata__") continue;
    if (name.size() > most_name_bytes) {
      fail("{}: a tensor's name has {} bytes, expected at most {}", file, name.size(),
           most_name_bytes);
    }
    const auto [place, is_new] = entries_.emplace(name, read_entry(header[name], rest, name, file));
    const Entry& entry = place->second;
    if (!is_new) fail("{} is in both {} and {}", name, entry.file, file);
    if (!by_place.emplace(std::pair(entry.bytes.data(), entry.bytes.size()), name).second) {
      fail("{}: {} overlaps another tensor", file, name);
    }
  }
  // The format has no gaps, so a header whose length is wrong cannot shift the data unnoticed.
  const char* covered = rest.data();
  for (const auto& [place, name] : by_place) {
    if (place.first < covered) fail("{}: {} overlaps another tensor", file, name);
    if (place.first > covered) fail("{}: there is a gap in the data before {}", file, name);
    covered += place.second;
  }
  if (const auto extra = rest.data() + rest.size() - covered; extra != 0) {
    fail("{} has {} bytes after its last tensor", file, extra);
  }
}

Checkpoint::Entry Checkpoint::take(const std::string& name, const opkiln::Extents& shape) {
  auto node = entries_.extract(name);
  if (!node) fail("the checkpoint has no tensor {}", name);
  Entry& entry = node.mapped();
  if (entry.shape != shape) {
    fail("{}: {} has shape {}, but config.json gives {}", entry.file, name, to_string(entry.shape),
         to_string(shape));
  }
  return std::move(entry);
}

}  // namespace llama
