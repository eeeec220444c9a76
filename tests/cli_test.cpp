// Runs the built command as a user would.
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <cstdio>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "opkiln/doctor.hpp"

namespace opkiln {
namespace {

using nlohmann::json;
using testing::HasSubstr;
using testing::Not;

struct Outcome {
  int status = 0;
  std::string output;
};

Outcome command(const std::string& arguments) {
  Outcome outcome;
  FILE* pipe = popen(("'" OPKILN_COMMAND "' " + arguments).c_str(), "r");
  for (int next = 0; (next = std::fgetc(pipe)) != EOF;) outcome.output += static_cast<char>(next);
  const int status = pclose(pipe);
  outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  return outcome;
}

json report_of(const std::string& arguments) {
  const Outcome outcome = command(arguments + " --json");
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  json report = json::parse(outcome.output);
  EXPECT_EQ(report["ok"], true);
  return report;
}

TEST(CommandLine, PrintsItsVersion) {
  const Outcome outcome = command("--version");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.output, std::string("opkiln ") + version() + "\n");
}

TEST(CommandLine, DoctorPrintsEveryCure) {
  const json findings = report_of("doctor")["findings"];
  ASSERT_FALSE(findings.empty());
  const std::string text = command("doctor").output;
  for (const json& finding : findings) {
    EXPECT_THAT(text, HasSubstr(finding["subject"].get<std::string>()));
    EXPECT_THAT(text, HasSubstr(finding["cure"].get<std::string>()));
  }
}

TEST(CommandLine, ListsOpsAndDescribesOne) {
  EXPECT_THAT(command("list").output, HasSubstr("layer_norm"));
  json op = report_of("list rms_norm --target sm_80");
  EXPECT_EQ(op["parameters"][0]["name"], "x");
  EXPECT_FALSE(op["workloads"].empty());
  EXPECT_FALSE(op["kernels"].empty());
}

TEST(CommandLine, ExplainsAChoiceForAGpuThatIsNotThere) {
  json report =
      report_of("explain rms_norm rows=3 n=77 dtype=float16 weight=float32 eps=0.5 --target 90");
  EXPECT_EQ(report["target"], "sm_90a");
  for (const char* part : {"float16[3, 77]", "weight=float32[77]", "eps=0.5"}) {
    EXPECT_THAT(report["problem"].get<std::string>(), HasSubstr(part));
  }
  EXPECT_EQ(report["kernels"][0]["verdict"], "chosen");
  EXPECT_THAT(command("explain rms_norm weight=none --target cpu").output,
              Not(HasSubstr("weight=")));
}

TEST(CommandLine, AResizedWorkloadKeepsItsOperandsAndTakesAResidual) {
  const auto problem = [](const std::string& arguments) {
    return report_of("explain " + arguments + " --target cpu")["problem"].get<std::string>();
  };
  EXPECT_THAT(problem("matmul --workload tied-logits m=3"), HasSubstr("strides [1, 2048]"));
  EXPECT_THAT(problem("matmul --workload bias-gelu-and-preactivation n=5"),
              HasSubstr("bias=bfloat16[5]"));
  EXPECT_THAT(problem("linear --workload llama-8b-down-decode rows=3"),
              HasSubstr("residual=bfloat16[3, 4096]"));
  EXPECT_THAT(problem("linear --workload llama-8b-down-decode residual=none"),
              Not(HasSubstr("residual=")));
  EXPECT_THAT(problem("linear features=10 gated=true residual=float32"),
              HasSubstr("residual=float32[1, 5]"));
}

TEST(CommandLine, ChecksEveryKernelOrANamedOne) {
  const std::string arguments = "check add_rms_norm rows=3 n=77 --device cpu";
  json first = report_of(arguments)["kernels"][0];
  EXPECT_EQ(first["axes"], json({{"rows", 3}, {"n", 77}}));
  EXPECT_EQ(first["elements_compared"], 2 * 3 * 77);
  const Outcome named =
      command(arguments + " --kernel " + first["kernel"].get<std::string>() + " 2>&1");
  EXPECT_THAT(named.output, HasSubstr("1 of 1 checks passed"));
  EXPECT_THAT(named.output, Not(HasSubstr("\r"))) << "a progress bar reached a pipe";
}

TEST(CommandLine, BenchReportsRatesThatAgree) {
  json timing =
      report_of("bench rms_norm rows=2 n=125 dtype=float32 weight=none --device cpu")["timings"][0];
  EXPECT_NEAR(timing["gigabytes_per_second"].get<double>() * timing["microseconds"].get<double>(),
              2, 1e-9);
}

TEST(CommandLine, NamesTheCauseOfBadInput) {
  for (const auto& [arguments, cause] : {
           std::pair{"", "Usage"},
           {"frobnicate", "frobnicate"},
           {"check rms_nrom", "rms_nrom"},
           {"check rms_norm layer_norm", "expected name=value"},
           {"check rows=3", "needs an op"},
           {"check --workload nowhere", "nowhere"},
           {"check rms_norm --workload nowhere", "nowhere"},
           {"check rms_norm width=3", "no axis or parameter \"width\""},
           {"explain linear n=8", "n is 8, expected no size"},
           {"explain matmul batch=4", "batch is 4, expected no size"},
           {"explain elementwise expression=z", "[elementwise] expression: at column 1"},
           {"check rms_norm rows=3x", "rows is \"3x\""},
           {"check rms_norm rows=-1", "rows is \"-1\""},
           {"check rms_norm eps=small", "expected a number"},
           {"check rms_norm dtype=int32", "int32"},
           {"check rms_norm dtype=float17", "float17"},
           {"bench rms_norm --device abacus", "abacus"},
           {"bench rms_norm --device cpu --kernel imagined", "imagined"},
           {"explain rms_norm --target sm_x", "sm_x"},
       }) {
    const Outcome outcome = command(std::string(arguments) + " 2>&1");
    EXPECT_EQ(outcome.status, 2) << arguments;
    EXPECT_THAT(outcome.output, HasSubstr(cause)) << arguments;
  }
  json report = json::parse(command("list nothing --json 2>/dev/null").output);
  EXPECT_EQ(report["ok"], false);
  EXPECT_THAT(report["error"].get<std::string>(), HasSubstr("nothing"));
}

}  // namespace
}  // namespace opkiln
