# Each target installs what it needs first: see scripts/setup.sh.
#
#   make demo      build, then check and time the ops on the best device
#   make llama     build the example that runs a language model: see docs/llama.md
#   make test      the C++ and Python tests, on the GPU too if there is one
#   make gpu-test  the same with compute-sanitizer and DRAWS random calls of each op; needs a GPU
#   make kernels   compile every CUDA kernel, with no GPU; VARIANTS=N compiles more of each
#   make old-nvrtc compile them and the tutorial's with each target's oldest NVRTC, and the oldest
#                  fast one; OPS=names takes only those ops
#   make sanitize  the C++ tests under ASan and UBSan, then under TSan, each in a build of its own
#   make fuzz      run each of FUZZERS (all by default) for FUZZ_SECONDS: see docs/limits.md
#   make lint      clang-format, clang-tidy, ruff and mypy
#   make format    rewrite the sources in the project's style
#   make docs      regenerate docs/ops.md, and the README's table and chart
#   make dist      build the sdist, and from it the wheel, into dist/
#
# PYTHON=path chooses the interpreter that .venv is made from, WERROR=ON fails on warnings, and
# PRECOMPILE=OFF builds without precompiled headers.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.ONESHELL:
.SILENT:
.NOTPARALLEL:
.PHONY: demo llama package test gpu-test kernels old-nvrtc sanitize fuzz lint format docs dist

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
	  OPKILN_STANDIN=$$PWD/$(full)/tests/standin \
	  .venv/bin/python -m pytest $(if $(DRAWS),--draws=$(DRAWS)) tests/python tests/compatibility \
	  $(wildcard ops/*/test_*.py examples/*/test_*.py)

gpu-test: package
	$(setup)
	$(full)/cli/opkiln explain rms_norm --target cuda >/dev/null
	.venv/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'
	PATH=$$PATH:$$cuda_home/bin
	has compute-sanitizer || { echo "compute-sanitizer, of the CUDA toolkit, is missing" >&2; exit 1; }
	$(MAKE) --no-print-directory --old-file=package test DRAWS=$(or $(DRAWS),200)

kernels: package
	$(setup)
	OPKILN_CACHE_DIR=$(full)/cache $(full)/tools/opkiln_compile_kernels $(VARIANTS)

old-nvrtc: package
	$(setup)
	for oldest in 12.1:sm_80 12.4:sm_90 12.8:; do
	  version=$${oldest%:*} target=$${oldest#*:}
	  find_old_nvrtc $$version
	  export OPKILN_NVRTC=$$old_nvrtc OPKILN_CACHE_DIR=$$PWD/$(full)/cache/nvrtc-$$version
	  $(full)/tools/opkiln_compile_kernels 1 $$target $(OPS)
	  .venv/bin/python -m pytest --quiet -p no:cacheprovider examples/tutorial \
	    tests/python/test_nvrtc.py -k "compile and ($${target:-compile} or locale)"
	done

# A child of fork() starts threads, which TSan refuses by default. ASan must leave room for CUDA.
sanitize:
	$(setup)
	export TSAN_OPTIONS="die_after_fork=0 suppressions='$$PWD/tests/tsan.supp'"
	export ASAN_OPTIONS=protect_shadow_gap=0
	for sanitizers in address,undefined thread; do
	  folder=build/$${sanitizers%,*}
	  cmake -S . -B $$folder -G Ninja --log-level=WARNING "$${cmake_options[@]}" \
	    -DOPKILN_SANITIZE=$$sanitizers -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1'
	  cmake --build $$folder --target opkiln_{,runtime_,cuda_,stress_}tests
	  ctest --test-dir $$folder --output-on-failure --no-tests=error --tests-regex '^opkiln_.*tests'
	done

# One instruction set is enough here, and builds faster. Every fuzzer runs, whatever the others find.
fuzz:
	source scripts/setup.sh; setup_clang; setup_compiler
	cmake -S . -B build/fuzz -G Ninja --log-level=WARNING "$${cmake_options[@]}" \
	  -DOPKILN_SANITIZE=address,undefined,fuzzer-no-link -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS='-O1 -g1 -march=native -DHWY_COMPILE_ONLY_STATIC -Wno-deprecated-declarations'
	cmake --build build/fuzz --target opkiln_fuzz
	cd build/fuzz
	export LD_LIBRARY_PATH=$$PWD/tests/standin:$${LD_LIBRARY_PATH:-} OPKILN_CACHE_DIR=$$PWD/cache
	export OPKILN_NUM_THREADS=1 UBSAN_OPTIONS=print_stacktrace=1
	failed=0
	for name in $(or $(FUZZERS),$$(tests/fuzz/opkiln_fuzz)); do
	  mkdir -p corpus/$$name findings
	  tests/fuzz/opkiln_fuzz --fuzzer=$$name --seeds=corpus/$$name corpus/$$name -verbosity=0 \
	    -max_total_time=$(or $(FUZZ_SECONDS),60) -max_len=16384 -mutate_depth=3 -timeout=25 \
	    -print_final_stats=1 -artifact_prefix=findings/$$name- || failed=1
	done
	exit $$failed

# Every linter reports.
lint: package
	source scripts/setup.sh; setup_linters
	failed=0; set +e; trap failed=1 ERR
	.venv/bin/clang-format --dry-run --Werror $(cpp_files)
	.venv/bin/python -m ruff check .
	.venv/bin/python -m ruff format --check .
	.venv/bin/python -m mypy python/opkiln
	.venv/bin/python -m mypy $(call files,benchmarks/*.py) scripts/tidy.py
	.venv/bin/python scripts/tidy.py .venv/bin/clang-tidy $(full) $(call files,*.c *.cpp)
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
	download 'matplotlib>=3.10'
	"$$downloads/wheels/bin/python" benchmarks/chart.py

# auditwheel tags the wheel with the oldest glibc that it runs on, as PyPI requires.
dist:
	$(setup)
	rm -rf build/dist
	"$$python" -m venv build/dist/tools
	PATH=$$PWD/build/dist/tools/bin:$$PATH
	pip install --quiet --disable-pip-version-check auditwheel build 'patchelf>=0.18'
	python -m build --outdir build/dist
	auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist
