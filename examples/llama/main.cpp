// Runs a Llama, Qwen2, Qwen3 or Qwen3-MoE model on opkiln. See docs/llama.md.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <fstream>
#include <iostream>
#include <limits>
#include <sstream>

#include "commands.hpp"

namespace llama {
namespace {

constexpr i64 most_batch = 4096;

struct Arguments {
  std::string model;
  std::string device;
  std::string dtype;
  std::string quantize;
  Precision precision;
  bool random = false;
  std::vector<std::string> prompts;
  std::string prompts_file;
  std::vector<std::string> kernels;
  bool benchmark = false;
  bool score = false;
  Settings settings;
};

/// Unlike CLI::Range, it refuses NaN.
CLI::Validator between(double least, double most) {
  const std::string range = fmt::format("from {} to {}", least, most);
  return {[=](const std::string& text) {
            const double value = std::strtod(text.c_str(), nullptr);
            return value >= least && value <= most ? "" : text + " is not " + range;
          },
          range};
}

void declare(CLI::App& app, Arguments& arguments) {
  Settings& settings = arguments.settings;
  const auto number = [&](const char* name, auto& value, double least, double most,
                          const char* help) {
    return app.add_option(name, value, help)->check(between(least, most))->capture_default_str();
  };
  app.add_option("model", arguments.model, "A Hugging Face folder, or a config file with --random")
      ->required();
  app.add_option("--device", arguments.device, "cpu, cuda or cuda:N; by default the best");
  app.add_option("--dtype", arguments.dtype, "Convert the weights; by default the config's")
      ->check(CLI::IsMember({"bfloat16", "float16", "float32"}));
  CLI::Option* quantize =
      app.add_option("--quantize", arguments.quantize, "Quantise the layers' weights while loading")
          ->check(CLI::IsMember({"fp8", "int4"}));
  app.add_option("--group-size", arguments.precision.group_size,
                 "The weights that share an int4 scale")
      ->check(CLI::IsMember({32, 64, 128}))
      ->capture_default_str();
  app.add_flag("--quantize-head", arguments.precision.quantizes_head, "Quantise the head too")
      ->needs(quantize);
  app.add_flag("--random", arguments.random, "Use random weights");
  app.add_flag("--batch-invariant", settings.options.batch_invariant,
               "Give a prompt the same bits in any batch");
  app.add_flag("!--no-pdl", settings.options.pdl, "Start no kernel before the last has finished");
  app.add_option("--kernel", arguments.kernels, "OP=NAME: use this kernel for that op")
      ->allow_extra_args(false);
  number("--sm-limit", settings.options.sm_limit, 0, 1e6, "The most SMs to hold; 0 is all");
  number("--page-size", settings.page_size, 1, 65536, "Tokens in a page of the cache");

  number("--temperature", settings.sampling.temperature, 0, 1e6, "0 is greedy");
  number("--top-k", settings.sampling.top_k, 0, 1e9, "0 is off");
  number("--top-p", settings.sampling.top_p, 0, 1, "1 is off");
  number("--min-p", settings.sampling.min_p, 0, 1, "0 is off");
  app.add_option("--seed", settings.sampling.seed, "Prompt i draws with seed + i");

  CLI::Option* benchmark = app.add_flag("--benchmark", arguments.benchmark, "Time the decode step");
  for (CLI::Option* option : {
           number("--batch", settings.batches, 1, most_batch, "Batch sizes")->delimiter(','),
           number("--context", settings.context, 1, most_positions, "Each sequence's length"),
           number("--bandwidth", settings.terabytes_per_second, 1e-6, 1e6, "TB/s, for the floor"),
           number("--replays", settings.replays, 0, 1e9, "Compare PDL on and off this many times"),
       }) {
    option->needs(benchmark);
  }
  for (CLI::Option* option : {
           app.add_option("--prompt", arguments.prompts, "Token ids; repeat it for a batch")
               ->allow_extra_args(false),
           app.add_option("--prompts", arguments.prompts_file,
                          "A file with a prompt on each line, or - for standard input"),
           number("--max-new-tokens", settings.max_new_tokens, 1, most_positions,
                  "For each prompt"),
           number("--chunk", settings.chunk, 1, 65536, "The most tokens in one prefill pass"),
           app.add_flag("--ignore-eos", settings.ignore_eos, "Go on after an end-of-sequence id"),
           app.add_option("--dump-logits", settings.logits_file,
                          "Write float32 [steps, prompts, vocabulary] to this file"),
       }) {
    option->excludes(benchmark);
  }
  app.add_flag("--score", arguments.score, "Print each prompt's perplexity instead of new tokens")
      ->excludes("--benchmark", "--dump-logits", "--max-new-tokens");
}

/// Ids that spaces or commas separate.
Prompt parse_prompt(std::string text, std::size_t number, i64 vocab) {
  std::ranges::replace(text, ',', ' ');
  std::istringstream words(text);
  Prompt prompt;
  for (std::string word; words >> word;) {
    i64 id = -1;
    const char* end = word.data() + word.size();
    if (std::from_chars(word.data(), end, id).ptr != end || id < 0 || id >= vocab) {
      fail("prompt {} has \"{:.40}\", expected token ids from 0 to {}", number, word, vocab - 1);
    }
    prompt.push_back(id);
  }
  if (prompt.empty()) fail("prompt {} is empty", number);
  return prompt;
}

std::vector<Prompt> read_prompts(const Arguments& arguments, i64 vocab) {
  std::vector<std::string> texts = arguments.prompts;
  if (const std::string& path = arguments.prompts_file; !path.empty()) {
    std::ifstream file;
    if (path != "-") file.open(path);
    std::istream& lines = path == "-" ? std::cin : file;
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
      if (line.find_first_not_of(" \t\r") != std::string::npos) texts.push_back(line);
    }
    if (!lines.eof()) fail("cannot read {}", path);
  }
  if (texts.empty()) fail("there is no prompt: give --prompt, --prompts or --benchmark");
  if (std::ssize(texts) > most_batch) {
    fail("there are {} prompts, expected at most {}", texts.size(), most_batch);
  }
  std::vector<Prompt> prompts;
  for (const std::string& text : texts) {
    prompts.push_back(parse_prompt(text, prompts.size() + 1, vocab));
  }
  return prompts;
}

/// Writing the logits must not destroy the model or the prompts, by any name or link.
void require_logits_apart(const Arguments& arguments) {
  namespace fs = std::filesystem;
  const fs::path output = arguments.settings.logits_file;
  std::vector<fs::path> inputs{arguments.model, arguments.prompts_file};
  std::error_code absent;
  for (const fs::path& file : fs::directory_iterator(arguments.model, absent)) {
    if (file.extension() == ".json" || file.extension() == ".safetensors") inputs.push_back(file);
  }
  for (const fs::path& input : inputs) {
    if (fs::equivalent(input, output, absent)) {
      fail("--dump-logits would replace {}, which is an input", input.string());
    }
  }
}

void run(Arguments& arguments) {
  require_logits_apart(arguments);
  for (const std::string& choice : arguments.kernels) {
    const std::size_t sign = choice.find('=');
    if (sign == std::string::npos) fail("--kernel is \"{}\", expected OP=NAME", choice);
    arguments.settings.options.kernels[choice.substr(0, sign)] = choice.substr(sign + 1);
  }
  const Config config = read_config(arguments.model);
  const auto prompts =
      arguments.benchmark ? std::vector<Prompt>() : read_prompts(arguments, config.vocab);
  Precision& precision = arguments.precision;
  if (!arguments.dtype.empty()) precision.dtype = opkiln::parse_dtype(arguments.dtype);
  if (arguments.quantize == "fp8") precision.format = Format::fp8;
  if (arguments.quantize == "int4") precision.format = Format::int4;
  const opkiln::Stream stream(arguments.device.empty() ? opkiln::best_device()
                                                       : opkiln::parse_device(arguments.device));
  Timer timer;
  const Model model = arguments.random ? random_model(config, precision, stream)
                                       : load_model(arguments.model, config, precision, stream);
  fmt::print(stderr, "{:.1f} MB of {} weights on {} in {:.2f} s\n",
             static_cast<double>(model.memory.bytes()) / 1e6,
             arguments.quantize.empty() ? to_string(model.dtype) : arguments.quantize,
             device_name(stream.device()), timer.lap());
  if (arguments.benchmark) {
    benchmark(model, arguments.settings, stream);
  } else if (arguments.score) {
    score(model, prompts, arguments.settings, stream);
  } else {
    generate(model, prompts, arguments.settings, stream);
  }
}

}  // namespace
}  // namespace llama

int main(int count, char** words) try {
  CLI::App app("Generates token ids from a Llama, Qwen2, Qwen3 or Qwen3-MoE model.", "llama");
  llama::Arguments arguments{.settings = {.options = opkiln::current_options()}};
  llama::declare(app, arguments);
  CLI11_PARSE(app, count, words);
  if (app.count("--group-size") > 0 && arguments.quantize != "int4") {
    llama::fail("--group-size needs --quantize int4");
  }
  llama::run(arguments);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "llama: " << error.what() << '\n';
  return 1;
}
