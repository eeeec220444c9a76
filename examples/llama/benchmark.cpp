// Times the decode step at a fixed context, and checks what it computes.
#include <cmath>
#include <cstdio>

#include "chain.hpp"
#include "commands.hpp"

namespace llama {
namespace {

/// Every matrix once, and the keys and values that attention can see.
double bytes_read(const Model& model, i64 batch, i64 context) {
  const Config& c = model.config;
  i64 elements = c.matrix_elements();
  for (const std::optional<i64>& window : c.windows) {
    elements += 2 * batch * std::min(context, window.value_or(context)) * c.kv_heads * c.head_dim;
  }
  return static_cast<double>(elements * size_of(model.dtype));
}

/// The median of five rounds, each of about 50 ms.
double microseconds_each(const opkiln::Stream& stream, const std::function<void()>& work) {
  work();
  const int repeats = static_cast<int>(std::clamp(5e4 / stream.time(work), 1.0, 200.0));
  std::vector<double> rounds(5);
  for (double& round : rounds) {
    round = stream.time([&] {
      for (int i = 0; i < repeats; ++i) work();
    });
  }
  std::ranges::sort(rounds);
  return rounds[rounds.size() / 2] / repeats;
}

/// The length of the difference over that of the reference, in the worst row. NaN stays.
double relative_error(const std::vector<float>& found, const std::vector<float>& reference,
                      i64 width) {
  double worst = 0;
  for (i64 first = 0; first < std::ssize(found) && !std::isnan(worst); first += width) {
    double error = 0;
    double size = 0;
    for (i64 i = first; i < first + width; ++i) {
      error += std::pow(found[i] - reference[i], 2);
      size += std::pow(reference[i], 2);
    }
    worst = std::max(error == 0 ? 0 : std::sqrt(error / size), worst);
  }
  return worst;
}

/// Rounding errors add up over the layers, much as a random walk does.
double error_limit(const Model& model) {
  const double rounding = model.dtype == DType::bfloat16  ? 0x1p-8
                          : model.dtype == DType::float16 ? 0x1p-11
                                                          : 0x1p-18;  // Long sums dominate.
  return 8 * rounding * std::sqrt(model.config.layers + 1);
}

class Trial {
 public:
  Trial(const Model& model, i64 batch, const Settings& settings, const opkiln::Stream& stream)
      : model_(model),
        settings_(settings),
        stream_(stream),
        batch_(batch),
        cache_(model, std::vector(batch, settings.context), settings.page_size, stream),
        step_(model, cache_, settings.sampling, stream) {
    Noise noise(model.dtype, stream);
    for (const Tensor& keys : cache_.keys) noise.fill(keys, 1);
    for (const Tensor& values : cache_.values) noise.fill(values, 1);
    step_.pass.place(std::vector(batch, Span{settings.context - 1, settings.context}), stream);
    upload(step_.pass.ids, random_ids(), stream);
  }

  /// Returns whether the checks pass.
  bool run() {
    const std::uint64_t compiled_before = opkiln::stats().compiles;
    Timer timer;
    const Chain chain(step_.calls, settings_.options, stream_);
    const opkiln::Graph graph(stream_, [&] { chain.run(); });
    const double planning_seconds = timer.lap();

    const double microseconds = microseconds_each(stream_, [&] { graph.launch(); });
    const double floor =
        bytes_read(model_, batch_, settings_.context) / (1e6 * settings_.terabytes_per_second);
    const i64 extra = step_.pass.memory.bytes() + cache_.tables.bytes() + chain.workspace_bytes();
    fmt::print(
        "batch {}, context {}: {:.1f} us a step, floor {:.1f} ({:.1f}%), planned in {:.2f} s with "
        "{} compiles, {:.1f} MB beyond weights and cache\n",
        batch_, settings_.context, microseconds, floor, 100 * floor / microseconds,
        planning_seconds, opkiln::stats().compiles - compiled_before,
        static_cast<double>(extra) / 1e6);
    std::fflush(stdout);
    const bool is_right = matches_general_kernels(graph);
    return (settings_.replays == 0 || matches_with_pdl_switched(graph)) && is_right;
  }

 private:
  std::vector<i64> random_ids() {
    std::vector<i64> ids(batch_);
    for (i64& id : ids) id = static_cast<i64>(random_()) % model_.config.vocab;
    return ids;
  }

  /// The logits, as floats or as their bits, and the tokens.
  template <class T>
  std::pair<std::vector<T>, std::vector<i64>> results(const opkiln::Graph& graph,
                                                      const std::vector<i64>& ids) {
    // NaN, in case a kernel leaves some unwritten.
    opkiln::fill_bytes(stream_.device(), step_.logits.data, std::byte{0xFF}, bytes_of(step_.logits),
                       stream_.handle());
    upload(step_.pass.ids, ids, stream_);
    graph.launch();
    return {download<T>(step_.logits, stream_), download<i64>(step_.pass.ids, stream_)};
  }

  bool matches_general_kernels(const opkiln::Graph& graph) {
    const bool on_cpu = stream_.device() == opkiln::Device::cpu();
    opkiln::Options options{.jit = settings_.options.jit, .pdl = false};
    for (const opkiln::Call& call : step_.calls) {
      options.kernels[call.op->name] = on_cpu ? "cpu_general" : "cuda_general";
    }
    const Chain chain(step_.calls, options, stream_);
    const opkiln::Graph general(stream_, [&] { chain.run(); });
    const std::vector ids = random_ids();
    const std::vector found = results<float>(graph, ids).first;
    const double error =
        relative_error(found, results<float>(general, ids).first, model_.config.vocab);
    const bool passed = error <= error_limit(model_);
    fmt::print("  {}: the logits differ from the general kernels' by {:.2g}, limit {:.2g}\n",
               passed ? "ok" : "FAILED", error, error_limit(model_));
    return passed;
  }

  /// Each replay has new tokens, so a kernel that reads too early finds the wrong values.
  bool matches_with_pdl_switched(const opkiln::Graph& graph) {
    opkiln::Options options = settings_.options;
    options.pdl = !options.pdl;
    const Chain chain(step_.calls, options, stream_);
    const opkiln::Graph switched(stream_, [&] { chain.run(); });
    for (i64 replay = 1; replay <= settings_.replays; ++replay) {
      const std::vector ids = random_ids();
      const auto with_pdl = results<std::uint32_t>(options.pdl ? switched : graph, ids);
      if (with_pdl != results<std::uint32_t>(options.pdl ? graph : switched, ids)) {
        fmt::print("  FAILED: replay {} gave other bits with PDL than without\n", replay);
        return false;
      }
    }
    fmt::print("  ok: {} replays gave the same bits with PDL on and off\n", settings_.replays);
    return true;
  }

  const Model& model_;
  const Settings& settings_;
  const opkiln::Stream& stream_;
  i64 batch_;
  Cache cache_;
  Step step_;
  std::mt19937 random_;
};

}  // namespace

void benchmark(const Model& model, const Settings& settings, const opkiln::Stream& stream) {
  bool passed = true;
  for (const i64 batch : settings.batches) passed &= Trial(model, batch, settings, stream).run();
  if (!passed) fail("a check failed");
}

}  // namespace llama
