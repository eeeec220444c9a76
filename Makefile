# Each target installs what it needs first: see scripts/setup.sh.
#
#   make demo      build, then check and time the ops on the best device
#   make llama     build the example that runs a language model: see docs/llama.md
#   make test      the C++ and Python tests, on the GPU too if there is one
#   make gpu-test  the same, but no GPU is a failure
#   make kernels   compile every CUDA kernel, with no GPU; VARIANTS=N compiles more of each
#   make lint      clang-format, clang-tidy, ruff and mypy
#   make format    rewrite the sources in the project's style
#   make docs      regenerate docs/ops.md
#
# PYTHON=path chooses the interpreter that .venv is made from, and WERROR=ON fails on warnings.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.ONESHELL:
.SILENT:
.NOTPARALLEL:
.PHONY: demo llama package test gpu-test kernels lint format docs

# The library alone, without Python.
plain := build/plain
# The library, the tests and the Python package, so that ctest and pytest share one build.
full := build/full

setup := source scripts/setup.sh; setup_compiler
configure_plain := cmake -S . -B $(plain) -G Ninja --log-level=WARNING "$${cmake_options[@]}"
# The files that match, whether or not they are committed yet.
files = $(wildcard $(shell git ls-files --cached --others --exclude-standard $(1:%='%')))
cpp_files = $(call files,*.c *.h *.cpp *.hpp *.cuh)

demo:
	$(setup)
	$(configure_plain)
	cmake --build $(plain) --target opkiln_cli
	for command in doctor check bench; do
	  printf '\n$$ opkiln %s\n' $$command
	  $(plain)/cli/opkiln $$command
	done

llama:
	$(setup)
	$(configure_plain)
	cmake --build $(plain) --target llama

package:
	$(setup)
	setup_python
	venv_install --verbose --no-build-isolation --no-deps --config-settings=build-dir=$(full) \
	  "$${cmake_options[@]/#-D/--config-settings=cmake.define.}" .
	cmake --build $(full)

test: package
	$(setup)
	ctest --test-dir $(full) --output-on-failure --no-tests=error
	OPKILN_CACHE_DIR=$$PWD/$(full)/cache OPKILN_LLAMA=$$PWD/$(full)/examples/llama/llama \
	  .venv/bin/python -m pytest tests/python $(wildcard ops/*/test_*.py examples/*/test_*.py)

gpu-test: package
	$(setup)
	$(full)/cli/opkiln explain rms_norm --target cuda >/dev/null
	.venv/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'
	$(MAKE) --no-print-directory --old-file=package test

kernels: package
	$(setup)
	OPKILN_CACHE_DIR=$(full)/cache $(full)/tools/opkiln_compile_kernels $(VARIANTS)

# Every linter reports. clang-tidy takes the largest files first, so that no core waits at the end.
lint: package
	source scripts/setup.sh; setup_linters
	failed=0; set +e; trap failed=1 ERR
	.venv/bin/clang-format --dry-run --Werror $(cpp_files)
	.venv/bin/python -m ruff check .
	.venv/bin/python -m ruff format --check .
	.venv/bin/python -m mypy python/opkiln
	.venv/bin/python -m mypy $(call files,benchmarks/*.py)
	ls -S $(call files,*.c *.cpp) | xargs -n 1 -P "$$(nproc)" \
	  .venv/bin/clang-tidy -p $(full) --quiet --extra-arg=-fno-caret-diagnostics
	exit $$failed

format:
	source scripts/setup.sh; install_system_packages; setup_linters
	.venv/bin/clang-format -i $(cpp_files)
	.venv/bin/python -m ruff check --select I --fix .
	.venv/bin/python -m ruff format .

docs:
	$(setup)
	$(configure_plain)
	cmake --build $(plain) --target opkiln_docs
