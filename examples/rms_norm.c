/* Plans rms_norm through the C ABI, runs it in place on the best device, and verifies the result.
 */
#include <math.h>
#include <opkiln/opkiln.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 4, WIDTH = 1536 };

static void require(opkiln_status status) {
  if (status == OPKILN_OK) return;
  fprintf(stderr, "%s\n", opkiln_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  static float input[ROWS * WIDTH];
  static float output[ROWS * WIDTH];
  for (int i = 0; i < ROWS * WIDTH; ++i) input[i] = sinf((float)i);

  const int64_t shape[] = {ROWS, WIDTH};
  opkiln_tensor x = {.ndim = 2, .dtype = {OPKILN_DTYPE_FLOAT, 32, 1}, .shape = shape};
  opkiln_buffer* memory = NULL;
  require(opkiln_find_device(NULL, &x.device));
  require(opkiln_buffer_create(x.device, sizeof input, &memory, &x.data));
  require(opkiln_copy(x.device, x.data, input, sizeof input, NULL));

  const double eps = 1e-5;
  const opkiln_value arguments[] = {{"x", OPKILN_VALUE_TENSOR, {.tensor = &x}},
                                    {"eps", OPKILN_VALUE_NUMBER, {.number = eps}}};
  const opkiln_call call = {.op = "rms_norm", .arguments = arguments, .argument_count = 2};
  opkiln_plan* plan = NULL;
  const char* kernel = NULL;
  require(opkiln_plan_create(&call, NULL, 0, &plan));
  require(opkiln_plan_describe(plan, &kernel, NULL));
  require(opkiln_plan_run(plan, &x, 1, &x, 1, NULL));

  require(opkiln_copy(x.device, output, x.data, sizeof output, NULL));
  require(opkiln_synchronize(x.device, NULL));
  opkiln_plan_destroy(plan);
  opkiln_buffer_destroy(memory);

  int wrong = 0;
  for (int row = 0; row < ROWS * WIDTH; row += WIDTH) {
    double squares = 0;
    for (int i = row; i < row + WIDTH; ++i) squares += (double)input[i] * input[i];
    const double scale = 1 / sqrt(squares / WIDTH + eps);
    for (int i = row; i < row + WIDTH; ++i) wrong += !(fabs(output[i] - input[i] * scale) < 1e-5);
  }
  printf("rms_norm ran %s: %d of %d values are wrong\n", kernel, wrong, ROWS * WIDTH);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
