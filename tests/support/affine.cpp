#include "tests/support/affine.hpp"

namespace opkiln::test::affine {
namespace {

double element(const Tensor& tensor, std::int64_t row, std::int64_t column) {
  const std::int64_t offset = tensor.row_offset(row) + (column * tensor.stride(-1));
  return static_cast<const float*>(tensor.data)[offset];
}

void reference(const Problem& problem, const Call& host, std::int64_t row,
               std::span<const std::int64_t> columns, ExactValues& exact) {
  for (const std::int64_t column : columns) {
    exact.set(result_slot(0), (row * problem.axis(1)) + column,
              (element(host.tensor(x), row, column) * host.get<double>(factor)) +
                  (host.has(bias) ? element(host.tensor(bias), 0, column) : 0));
  }
}

}  // namespace

Op declaration(std::string name) {
  return {
      .name = std::move(name),
      .axes = {{.name = "rows", .dynamic = true}, {.name = "n"}},
      .parameters = {{.name = "x", .shape = "rows..., n", .dtypes = floating_dtypes},
                     {.name = "bias", .shape = "n", .dtype_of = "x", .optional = true},
                     {.name = "factor",
                      .kind = ParameterKind::number,
                      .keyword_only = true,
                      .default_value = 2.0,
                      .minimum = 0}},
      .results = {{.name = "y", .shape = "rows..., n", .dtype_of = "x", .may_be = {"x"}}},
      .cost =
          [](const Problem& problem) {
            return Cost{.flops = 2.0 * static_cast<double>(problem.tensor(x).numel())};
          },
      .reference = {[](const Problem& problem) { return Tasks{problem.axis(0), problem.axis(1)}; },
                    reference},
  };
}

const Op& add() {
  return registry().add_op(declaration("affine_" + std::to_string(registry().ops().size())));
}

Call fake_call(const Op& op, std::int64_t row_count, std::int64_t width) {
  return Call(op).set("x", Tensor::fake({row_count, width}, DType::float32));
}

}  // namespace opkiln::test::affine
