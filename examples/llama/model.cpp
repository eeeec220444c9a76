#include "model.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <opkiln/ops.hpp>

namespace llama {
namespace {

constexpr i64 block_elements = i64{1} << 20;

/// Writes `to`, which is on any device, from float values in host memory. Waits for the stream.
void convert(const Tensor& to, const void* from, DType dtype, double factor,
             const opkiln::Stream& stream) {
  const i64 most = std::min(to.numel(), block_elements);
  Memory host(opkiln::Device::cpu());
  const Tensor aligned = host.allocate(dtype, {most});
  const Tensor converted = host.allocate(to.dtype, {most});
  for (i64 first = 0; first < to.numel(); first += most) {
    const i64 count = std::min(most, to.numel() - first);
    std::memcpy(aligned.data, static_cast<const char*>(from) + (first * size_of(dtype)),
                count * size_of(dtype));
    opkiln::elementwise({.expression = "x * factor",
                         .operands = {{"x", part_of(aligned, 0, {count})}, {"factor", factor}},
                         .out_dtype = to.dtype},
                        part_of(converted, 0, {count}));
    copy(part_of(to, first, {count}), converted.data, stream);
    wait(stream);
  }
}

/// Gives values to the place of the tensor with that name in a checkpoint.
using Fill = std::function<void(const std::string& name, const Tensor& place)>;

Model assemble(const Config& c, DType dtype, opkiln::Device device, const Fill& fill) {
  const i64 elements = c.matrix_elements() + (c.tied ? 0 : c.vocab * c.hidden);
  require_room(device, elements * size_of(dtype), "the weights");
  Model model{.config = c, .dtype = dtype, .memory = Memory(device)};

  const auto tensor = [&](const std::string& name, const opkiln::Extents& shape) {
    const Tensor whole = model.memory.allocate(dtype, shape);
    fill(name + ".weight", whole);
    return whole;
  };
  // Stacks the projections that read the same input, so that one kernel runs them all.
  using Parts = std::vector<std::pair<std::string, i64>>;
  const auto linear = [&](const Parts& parts, i64 inputs, bool has_bias) {
    i64 rows = 0;
    for (const auto& part : parts) rows += part.second;
    Linear fused{.weight = model.memory.allocate(dtype, {rows, inputs})};
    if (has_bias) fused.bias = model.memory.allocate(dtype, {rows});
    i64 first = 0;
    for (const auto& [name, count] : parts) {
      fill(name + ".weight", part_of(fused.weight, first * inputs, {count, inputs}));
      if (fused.bias) fill(name + ".bias", part_of(*fused.bias, first, {count}));
      first += count;
    }
    return fused;
  };

  const i64 q_width = c.heads * c.head_dim;
  const i64 kv_width = c.kv_heads * c.head_dim;
  model.embedding = tensor("model.embed_tokens", {c.vocab, c.hidden});
  for (i64 index = 0; index < c.layers; ++index) {
    const std::string prefix = fmt::format("model.layers.{}.", index);
    const std::string attention = prefix + "self_attn.";
    const std::string mlp = prefix + "mlp.";
    Layer& layer = model.layers.emplace_back();
    layer.attention_norm = tensor(prefix + "input_layernorm", {c.hidden});
    layer.qkv = linear({{attention + "q_proj", q_width},
                        {attention + "k_proj", kv_width},
                        {attention + "v_proj", kv_width}},
                       c.hidden, c.qkv_bias);
    if (c.head_norms) {
      layer.q_norm = tensor(attention + "q_norm", {c.head_dim});
      layer.k_norm = tensor(attention + "k_norm", {c.head_dim});
    }
    layer.output = linear({{attention + "o_proj", c.hidden}}, q_width, c.output_bias);
    layer.mlp_norm = tensor(prefix + "post_attention_layernorm", {c.hidden});
    layer.gate_up =
        linear({{mlp + "gate_proj", c.ffn}, {mlp + "up_proj", c.ffn}}, c.hidden, c.mlp_bias);
    layer.down = linear({{mlp + "down_proj", c.hidden}}, c.ffn, c.mlp_bias);
  }
  model.norm = tensor("model.norm", {c.hidden});
  model.head = c.tied ? model.embedding : tensor("lm_head", {c.vocab, c.hidden});
  return model;
}

}  // namespace

Model load_model(const std::filesystem::path& folder, Config config, std::optional<DType> dtype,
                 const opkiln::Stream& stream) {
  Checkpoint checkpoint(folder);
  if (checkpoint.has("lm_head.weight")) config.tied = false;
  const auto& tensors = checkpoint.remaining();
  if (tensors.empty()) fail("the checkpoint in {} has no tensors", folder.string());
  const DType chosen = dtype.value_or(config.dtype.value_or(tensors.begin()->second.dtype));

  Model model =
      assemble(config, chosen, stream.device(), [&](const std::string& name, const Tensor& place) {
        const Checkpoint::Entry stored = checkpoint.take(name, place.shape);
        if (stored.dtype == place.dtype) {
          copy(place, stored.bytes.data(), stream);
        } else {
          convert(place, stored.bytes.data(), stored.dtype, 1, stream);
        }
      });
  wait(stream);
  // To ignore a tensor would be to run another model. Old files carry RoPE's frequencies.
  for (const auto& [name, entry] : checkpoint.remaining()) {
    if (!name.ends_with("rotary_emb.inv_freq")) {
      fail("{}: {} has no place in the model that config.json describes", entry.file, name);
    }
  }
  return model;
}

Model random_model(const Config& config, std::optional<DType> dtype, const opkiln::Stream& stream) {
  const DType chosen = dtype.value_or(config.dtype.value_or(DType::bfloat16));
  Noise noise(chosen, stream);
  Model model = assemble(config, chosen, stream.device(),
                         [&](const std::string& /*name*/, const Tensor& place) {
                           // A matrix keeps the size of its input.
                           noise.fill(place, place.rank() == 2 ? 1 / std::sqrt(place.size(1)) : 1);
                         });
  wait(stream);
  return model;
}

void require_room(opkiln::Device device, i64 bytes, std::string_view what) {
  const i64 installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (device == opkiln::Device::cpu() && bytes > installed) {
    fail("{} would take {} MiB, and this machine has {}", what, bytes >> 20, installed >> 20);
  }
}

Noise::Noise(DType dtype, opkiln::Stream stream)
    : dtype_(dtype),
      stream_(std::move(stream)),
      memory_(stream_.device()),
      normal_(2 * block_elements) {
  std::normal_distribution<float> normal;
  for (float& value : normal_) value = normal(random_);
}

void Noise::fill(const Tensor& tensor, double deviation) {
  Tensor& block = blocks_[deviation];
  if (block.data == nullptr) {
    block = memory_.allocate(dtype_, {std::ssize(normal_)});
    convert(block, normal_.data(), DType::float32, deviation, stream_);
  }
  for (i64 first = 0; first < tensor.numel(); first += block_elements) {
    const i64 count = std::min(block_elements, tensor.numel() - first);
    const i64 offset = static_cast<i64>(random_()) % block_elements / 8 * 8;  // Aligned is faster.
    copy(part_of(tensor, first, {count}), part_of(block, offset, {count}).data, stream_);
  }
}

}  // namespace llama
