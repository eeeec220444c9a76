// Runs rms_norm through the typed C++ API on the best device, and verifies the result.
#include <cmath>
#include <cstdio>
#include <opkiln/opkiln.hpp>
#include <vector>

int main() try {
  constexpr int rows = 4;
  constexpr int width = 1536;
  constexpr double eps = 1e-5;
  constexpr std::size_t bytes = sizeof(float) * rows * width;
  std::vector<float> input(rows * width);
  std::vector<float> output(rows * width);
  for (int i = 0; i < rows * width; ++i) input[i] = std::sin(static_cast<float>(i));

  const opkiln::Device device = opkiln::best_device();
  const opkiln::Stream stream(device);
  const opkiln::Buffer x_memory(device, bytes);
  const opkiln::Buffer y_memory(device, bytes);
  const auto x =
      opkiln::Tensor::view(x_memory.data(), opkiln::DType::float32, {rows, width}, device);
  const auto y = opkiln::Tensor::view(y_memory.data(), x.dtype, x.shape, device);
  opkiln::copy_bytes(device, x.data, input.data(), bytes, stream.handle());

  // One line compiles, plans and runs.
  opkiln::rms_norm({.x = x, .eps = eps}, y, {.stream = stream.handle()});

  opkiln::copy_bytes(device, output.data(), y.data, bytes, stream.handle());
  opkiln::synchronize(device, stream.handle());

  int wrong = 0;
  for (int row = 0; row < rows * width; row += width) {
    double squares = 0;
    for (int i = row; i < row + width; ++i) squares += std::pow(input[i], 2);
    const double scale = 1 / std::sqrt(squares / width + eps);
    for (int i = row; i < row + width; ++i)
      wrong += !(std::abs(output[i] - input[i] * scale) < 1e-5);
  }
  std::printf("rms_norm on %s: %d values are wrong\n", to_string(device).c_str(), wrong);
  return wrong == 0 ? 0 : 1;
} catch (const opkiln::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
