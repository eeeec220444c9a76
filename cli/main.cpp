#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <string>

#include "commands.hpp"
#include "opkiln/doctor.hpp"
#include "opkiln/error.hpp"

namespace opkiln::cli {
namespace {

enum ExitStatus : std::uint8_t { success = 0, failure = 1, bad_input = 2 };

struct Invocation {
  Report (*command)(const Request&) = nullptr;
  Request request;
  bool json = false;
};

void declare_commands(CLI::App& app, Invocation& invocation) {
  Request& request = invocation.request;
  const auto add = [&](const char* name, decltype(Invocation::command) command, const char* doc) {
    CLI::App* added = app.add_subcommand(name, doc);
    added->add_flag("--json", invocation.json, "Print JSON instead of tables");
    added->callback([&invocation, command] { invocation.command = command; });
    return added;
  };
  add("doctor", doctor_command, "Show what this machine has, and how to mend what it lacks");
  CLI::App* list = add("list", list_command, "List the ops, or describe one");
  CLI::App* explain = add("explain", explain_command, "Say why each kernel is chosen or refused");
  CLI::App* check =
      add("check", check_command, "Compare every supporting kernel with the reference");
  CLI::App* bench =
      add("bench", bench_command, "Time the chosen kernel against the device's limits");

  list->add_option("op", request.words, "The op to describe")->expected(0, 1);
  for (CLI::App* command : {explain, check, bench}) {
    command
        ->add_option("call", request.words, "An op, then name=value for axes, dtype and settings")
        ->required(command == explain);
    command->add_option("--workload", request.workload, "Start from this named shape");
  }
  for (CLI::App* command : {list, explain}) {
    command->add_option("--target", request.target, "cpu, cuda or an architecture such as sm_90");
  }
  for (CLI::App* command : {check, bench}) {
    command->add_option("--device", request.device, "cpu, cuda or cuda:N; the best by default");
    command->add_option("--kernel", request.kernel, "Run only this kernel");
    command->add_option("--seed", request.seed, "For the random inputs");
  }
  bench->add_flag("--all-kernels", request.all_kernels, "Time every supporting kernel")
      ->excludes("--kernel");
}

ExitStatus complain(const Invocation& invocation, const std::string& message, ExitStatus status) {
  if (invocation.json) std::cout << to_json({.ok = false, .facts = {{{"error"}, message}}});
  std::cerr << "opkiln: " << message << '\n';
  return status;
}

ExitStatus run(int argc, char** argv) {
  Invocation invocation;
  CLI::App app("Inspects, checks and times opkiln's operators.", "opkiln");
  try {
    app.set_version_flag("--version", std::string("opkiln ") + version());
    app.require_subcommand(0, 1);
    declare_commands(app, invocation);
    app.parse(argc, argv);
    if (invocation.command == nullptr) {
      std::cerr << app.help();
      return bad_input;
    }
    const Report report = invocation.command(invocation.request);
    std::cout << (invocation.json ? to_json(report) : to_text(report)) << std::flush;
    if (!std::cout) return complain({}, "cannot write to standard output", failure);
    return report.ok ? success : failure;
  } catch (const CLI::Success& request) {
    app.exit(request);
    return success;
  } catch (const CLI::ParseError& error) {
    return complain(invocation, std::string(error.what()) + "; see --help", bad_input);
  } catch (const Error& error) {
    return complain(invocation, error.what(),
                    error.code() == ErrorCode::invalid_argument ? bad_input : failure);
  } catch (const std::exception& error) {
    return complain(invocation, error.what(), failure);
  }
}

}  // namespace
}  // namespace opkiln::cli

int main(int argc, char** argv) { return opkiln::cli::run(argc, argv); }
