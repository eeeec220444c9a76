#include "builtin/family.hpp"

#include <algorithm>

#include "core/fork.hpp"
#include "cuda/source.hpp"
#include "declare/op_rules.hpp"
#include "declare/tile_kernel.hpp"

namespace opkiln::builtin {
namespace {

/// Runs `next` after what `steps` has.
template <class... Arguments>
void append(std::function<void(Arguments...)>& steps,
            const std::function<void(Arguments...)>& next) {
  if (!next) return;
  steps = !steps ? next : [first = steps, next](Arguments... arguments) {
    first(arguments...);
    next(arguments...);
  };
}

void attach(const Hook& hook, Op& op) {
  append(op.refine, hook.refine);
  append(op.complete_example, hook.example);
  append(op.make_valid, hook.make_valid);
  if (hook.cost) op.cost = hook.cost;
  if (hook.tolerance) op.tolerance = hook.tolerance;
  if (hook.tuning_class) op.tuning_class = hook.tuning_class;
  if (hook.also_accepts) op.also_accepts = hook.also_accepts;
  if (hook.reference) op.reference.run = hook.reference;
}

void add(Registry& registry, declare::Declaration given, const std::string& folder,
         std::span<const Hook> hooks) {
  const auto hook_named = [&](const std::string& name) -> const Hook& {
    return *std::ranges::find(hooks, name, &Hook::name);
  };
  formula::HostCode host;
  if (std::string& file = given.formula.source.name; !file.empty()) {
    host = hook_named(file).formula;
    file.insert(0, folder);
  }
  for (const declare::HookUse& use : given.hooks) {
    if (use.role != "cpu") continue;
    host.in_float32 = hook_named(use.function).cpu;
    given.gives_cpu_kernel = true;
  }
  formula::Code code{.is_built_in = true};
  if (host.in_float32 != nullptr) code.host = [host](bool /*may_compile*/) { return host; };

  Op built = declare::op_from(std::move(given));
  const declare::Declaration& declared = *built.declaration;
  formula::give_reference(built, code);
  for (const declare::HookUse& use : declared.hooks) attach(hook_named(use.function), built);
  const Op& op = registry.add_op(std::move(built));

  for (const declare::KernelDeclaration& kernel : declared.kernels) {
    const std::string& function = kernel.hooked.function;
    const auto hook = function.empty() ? nullptr : hook_named(function).constants;
    // Its rules are parsed at the op's first use on a GPU, so that the library starts quickly.
    registry.add_provider(
        op.name, [&kernel, folder, hook](const Op& owner, const Target& target, KernelList& list) {
          if (target.backend != Backend::cuda) return;
          declare::KernelDeclaration placed = kernel;
          placed.definition.source.name.insert(0, folder);
          declare::tile_kernels(owner, std::move(placed),
                                {.members = owner.declaration->members,
                                 .is_built_in = true,
                                 .takes_every_option = true,
                                 .hook = hook})
              .provider(owner, target, list);
        });
  }
  for (const declare::HookUse& use : declared.hooks) {
    if (use.role == "kernels") registry.add_provider(op.name, hook_named(use.function).kernels);
  }
  registry.add_provider(op.name, formula::general_kernels(op, code));
}

}  // namespace

void add_family(Registry& registry, std::string_view file, std::initializer_list<Hook> hooks) {
  const std::string_view text =
      std::ranges::find(cuda::embedded_headers(), file, &cuda::Header::name)->text;
  const std::string folder(file.substr(0, file.rfind('/') + 1));
  for (declare::Declaration& declared : declare::parse_declarations(text, file)) {
    add(registry, std::move(declared), folder, hooks);
  }
}

}  // namespace opkiln::builtin

opkiln::Registry& opkiln::registry() {
  return *made_once([] {
    auto made = std::make_unique<Registry>();
    builtin::add_families(*made);
    return made;
  });
}
