// The C functions that infer, plan and run.
#include <string>

#include "capi/boundary.hpp"
#include "capi/convert.hpp"
#include "capi/option_list.hpp"

using namespace opkiln;
using namespace opkiln::capi;

struct opkiln_plan {
  Plan plan;
};

opkiln_status opkiln_run(const opkiln_call* call, const opkiln_run_options* options) {
  return guarded([&] { run(to_call(call), to_run_options(options)); });
}

opkiln_status opkiln_infer(const opkiln_call* call, const opkiln_tensor** results,
                           size_t* result_count) {
  return guarded([&] {
    thread_local InlineVector<Tensor, max_results> fakes;
    thread_local InlineVector<opkiln_tensor, max_results> views;
    cleared(results, "results");
    *non_null(result_count, "result_count") = 0;
    fakes.assign(Problem(to_call(call)).results());
    views.clear();
    for (const Tensor& fake : fakes) views.push_back(from_fake(fake));
    *results = views.data();
    *result_count = views.size();
  });
}

opkiln_status opkiln_plan_create(const opkiln_call* call, const opkiln_value* options,
                                 size_t option_count, opkiln_plan** plan) {
  return guarded([&] {
    opkiln_plan*& result = cleared(plan, "plan");
    const Problem problem(to_call(call));
    const OptionList given("plan", options, option_count,
                           {"target", "kernel", "up_to", "stream", "artifact", "assume_supported"});
    std::optional<Artifact> artifact;
    if (const auto path = given.text("artifact")) artifact = Artifact::load(std::string(*path));
    const Target target = given.target(problem);
    result = new opkiln_plan{
        Plan(problem, {.kernel = given.kernel(problem.op(), target),
                       .target = target,
                       .up_to = given.flag("up_to").value_or(false),
                       .stream = given.stream(),
                       .artifact = artifact ? &*artifact : nullptr,
                       .assume_supported = given.flag("assume_supported").value_or(false)})};
  });
}

void opkiln_plan_destroy(opkiln_plan* plan) { delete plan; }

opkiln_status opkiln_plan_describe(const opkiln_plan* plan, const char** kernel,
                                   size_t* workspace_size) {
  return guarded([&] {
    const Plan& planned = non_null(plan, "plan")->plan;
    if (kernel != nullptr) *kernel = planned.kernel().metadata().name.c_str();
    if (workspace_size != nullptr) *workspace_size = planned.workspace_size();
  });
}

opkiln_status opkiln_plan_initialize_workspace(const opkiln_plan* plan,
                                               const opkiln_run_options* options) {
  return guarded(
      [&] { non_null(plan, "plan")->plan.initialize_workspace(to_run_options(options)); });
}

opkiln_status opkiln_plan_run(const opkiln_plan* plan, const opkiln_tensor* inputs,
                              size_t input_count, const opkiln_tensor* outputs, size_t output_count,
                              const opkiln_run_options* options) {
  return guarded([&] {
    const Plan& planned = non_null(plan, "plan")->plan;
    const Op& op = planned.problem().op();
    planned.run(to_tensors(op, inputs, input_count, "inputs"),
                to_tensors(op, outputs, output_count, "outputs"), to_run_options(options));
  });
}

opkiln_status opkiln_plan_run_call(const opkiln_plan* plan, const opkiln_call* call,
                                   const opkiln_run_options* options) {
  return guarded([&] {
    const Plan& planned = non_null(plan, "plan")->plan;
    planned.run(to_call(call, &planned.problem().op()), to_run_options(options));
  });
}
