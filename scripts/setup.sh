# Functions that install what is missing, for the Makefile to source from the repository's root.
# A machine that has everything needs no network. Only apt writes outside this folder.

venv=$PWD/.venv
downloads=$PWD/build/downloads
python=${PYTHON:-python3}

has() { command -v "$1" >/dev/null; }
has_gpu() { nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; }

# Those given too. Without apt, or without the right to use it, CMake fetches the libraries itself.
install_system_packages() {
  has apt-get || return 0
  local package missing=() offered=() as_root=()
  for package in g++ git cmake ninja-build ccache pkg-config python3-venv python3-dev libhwy-dev \
    libfmt-dev nlohmann-json3-dev libxxhash-dev libcli11-dev libgtest-dev libgmock-dev \
    librapidcheck-dev "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  if "${as_root[@]}" apt-get update -qq; then
    for package in "${missing[@]}"; do
      if apt-cache show "$package" &>/dev/null; then offered+=("$package"); fi
    done
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq --no-install-recommends "${offered[@]}" && return 0
  fi
  echo "apt could not install ${missing[*]}; going on without." >&2
}

# Installs wheels that are no part of the tests' environment.
download() {
  [[ -x $downloads/wheels/bin/pip ]] || "$python" -m venv "$downloads/wheels"
  "$downloads/wheels/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# Sets cuda_home to the toolkit, or else to NVIDIA's wheels.
find_cuda() {
  for cuda_home in "${CUDA_HOME:-}" "${CUDA_PATH:-}" /usr/local/cuda /opt/cuda /usr; do
    [[ -f $cuda_home/include/cuda.h && -f $cuda_home/include/nvrtc.h ]] && return 0
  done
  download 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-nvtx==13.0.*'
  cuda_home=$(echo "$downloads"/wheels/lib/python*/site-packages/nvidia/cu13)
  export OPKILN_NVRTC=${OPKILN_NVRTC:-$cuda_home/lib/libnvrtc.so.13}
}

# Sets old_nvrtc to the library of NVRTC $1, such as 12.1.
find_old_nvrtc() {
  local folder=$downloads/nvrtc-$1
  old_nvrtc=$folder/nvidia/cuda_nvrtc/lib/libnvrtc.so.12
  [[ -f $old_nvrtc ]] || download --upgrade --target "$folder" "nvidia-cuda-nvrtc-cu12==$1.*"
}

# Sets cmake_options. Every build folder uses the same ones, so that ccache serves them all.
setup_compiler() {
  install_system_packages
  local cmake_version
  cmake_version=$(cmake --version 2>/dev/null | awk 'NR == 1 { print $3 }' || true)
  if ! has ninja || ! printf '%s\n' 3.24 "$cmake_version" | sort --version-sort --check=quiet; then
    download cmake ninja
    PATH=$downloads/wheels/bin:$PATH
  fi
  find_cuda
  # Left alone, CMake picks c++ and pip's build g++, which ccache takes for two compilers.
  export CC=${CC:-cc} CXX=${CXX:-c++}
  cmake_options=(-DOPKILN_TESTS=ON "-DOPKILN_WERROR=${WERROR:-OFF}"
    "-DOPKILN_PRECOMPILE=${PRECOMPILE:-ON}"
    "-DOPKILN_CUDA_INCLUDE=$cuda_home/include" "-DOPKILN_NVRTC_INCLUDE=$cuda_home/include")
  if has ccache; then cmake_options+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  # Without this, ccache keeps nothing that uses a precompiled header.
  export CCACHE_SLOPPINESS=${CCACHE_SLOPPINESS:-pch_defines,time_macros}
}

# For libFuzzer. Debian 12's default clang lacks parts of C++20, so a numbered one comes first.
setup_clang() {
  install_system_packages clang-19 libclang-rt-19-dev llvm-19
  export CC=clang CXX=clang++
  if has clang++-19; then CC=clang-19 CXX=clang++-19; fi
}

# PyPI's PyTorch brings gigabytes of CUDA libraries, so one that is installed already comes first,
# and conda-forge's CPU build second where there is no GPU.
create_venv() {
  if "$python" -c 'import torch' 2>/dev/null; then
    "$python" -m venv "$venv"
    # Unlike --system-site-packages, this works when $python is in a virtual environment too.
    "$python" -c 'import site; print(*site.getsitepackages(), site.getusersitepackages(), sep="\n")' \
      >"$(echo "$venv"/lib/python*/site-packages)/inherited.pth"
  elif ! has_gpu && has micromamba &&
    micromamba create --yes --quiet --prefix "$downloads/pytorch" --override-channels \
      --channel conda-forge python=3.12 pytorch-cpu numpy; then
    "$downloads/pytorch/bin/python" -m venv --system-site-packages "$venv"
  else
    "$python" -m venv "$venv"
  fi
}

venv_install() { "$venv/bin/python" -m pip install --disable-pip-version-check "$@"; }

setup_python() {
  "$venv/bin/python" -c 'import pip' 2>/dev/null || create_venv
  venv_install --quiet --requirement scripts/requirements-test.txt
}

setup_linters() {
  setup_python
  venv_install --quiet --requirement scripts/requirements-lint.txt
}
