// The C functions that load and run a saved program.
#include "opkiln/program.hpp"

#include <vector>

#include "capi/boundary.hpp"
#include "capi/convert.hpp"
#include "core/per_thread.hpp"

using namespace opkiln;
using namespace opkiln::capi;

struct opkiln_program {
  Program program;
  std::vector<std::vector<opkiln_tensor>> outputs;  ///< By launch list.
};

namespace {

/// `storage` is reused from run to run, so that only a thread's first one allocates.
std::span<const Tensor> convert(const opkiln_tensor* tensors, std::size_t count,
                                std::string_view name, std::vector<Tensor>& storage) {
  storage.clear();
  for (const opkiln_tensor& tensor : list(tensors, count, name)) {
    try {
      storage.push_back(to_tensor(tensor));
    } catch (const Error& error) {
      fail(error.code(), "{}[{}]: {}", name, storage.size(), error.what());
    }
  }
  return storage;
}

struct Storage {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
};

}  // namespace

opkiln_status opkiln_program_load(const char* path, const opkiln_tensor* constants,
                                  size_t constant_count, opkiln_program** program) {
  return guarded([&] {
    opkiln_program*& result = cleared(program, "program");
    auto loaded = std::make_unique<opkiln_program>(
        opkiln_program{.program = Program::load(non_null(path, "path"))});
    if (constant_count > 0) {
      loaded->program = loaded->program.with_constants(
          convert(constants, constant_count, "constants", per_thread<Storage>().inputs));
    }
    for (std::size_t index = 0; index < loaded->program.list_count(); ++index) {
      std::vector<opkiln_tensor>& outputs = loaded->outputs.emplace_back();
      for (const Tensor& fake : loaded->program.interface(index).outputs) {
        outputs.push_back(from_fake(fake));
      }
    }
    result = loaded.release();
  });
}

void opkiln_program_destroy(opkiln_program* program) { delete program; }

opkiln_status opkiln_program_prepare(const opkiln_program* program, opkiln_device device,
                                     size_t* workspace_size) {
  return guarded([&] {
    const Program& loaded = non_null(program, "program")->program;
    loaded.prepare(to_device(device));
    if (workspace_size != nullptr) *workspace_size = loaded.workspace_size();
  });
}

opkiln_status opkiln_program_infer(const opkiln_program* program, const opkiln_tensor* inputs,
                                   size_t input_count, const opkiln_tensor** outputs,
                                   size_t* output_count) {
  return guarded([&] {
    cleared(outputs, "outputs");
    *non_null(output_count, "output_count") = 0;
    const std::size_t index = non_null(program, "program")
                                  ->program.list_for(convert(inputs, input_count, "inputs",
                                                             per_thread<Storage>().inputs));
    *outputs = program->outputs[index].data();
    *output_count = program->outputs[index].size();
  });
}

opkiln_status opkiln_program_initialize_workspace(const opkiln_program* program,
                                                  opkiln_device device,
                                                  const opkiln_run_options* options) {
  return guarded([&] {
    const Program& loaded = non_null(program, "program")->program;
    loaded.initialize_workspace(to_device(device), to_run_options(options));
  });
}

opkiln_status opkiln_program_run(const opkiln_program* program, const opkiln_tensor* inputs,
                                 size_t input_count, const opkiln_tensor* outputs,
                                 size_t output_count, const opkiln_run_options* options) {
  return guarded([&] {
    const Program& loaded = non_null(program, "program")->program;
    loaded.run(convert(inputs, input_count, "inputs", per_thread<Storage>().inputs),
               convert(outputs, output_count, "outputs", per_thread<Storage>().outputs),
               to_run_options(options));
  });
}
