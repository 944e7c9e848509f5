#!/usr/bin/env bash
# The GGUF cell: builds llama-cpp-python once, then runs the tests marked `gguf`.
# Its source, its wheel and the converted models are kept, so that a second run only tests.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-.venv/bin/python}
version=0.3.38
cache=${XDG_CACHE_HOME:-$HOME/.cache}/strata-tests/llama-cpp-python-$version
source=$cache/llama_cpp_python-$version
# The RPC backend gives the tests a second device, in place of a GPU.
flags="-DLLAVA_BUILD=OFF -DGGML_RPC=ON"
# llama.cpp is compiled for the processor that builds it.
wheels=$cache/wheel-$({ echo "$flags"; uname -m; grep -m1 -E '^(flags|Features)' /proc/cpuinfo || true; } | cksum | tr -d ' ')

pip() { "$python" -m pip --quiet --disable-pip-version-check "$@"; }

# llama.cpp's converter imports the first two; the build needs the others.
pip install requests sentencepiece scikit-build-core cmake ninja
PATH=$(cd "$(dirname "$(command -v "$python")")" && pwd):$PATH

if [ ! -d "$source" ]; then
  pip download --no-deps --no-build-isolation --no-binary llama-cpp-python \
    --dest "$cache" "llama-cpp-python==$version"
  unpacked=$(mktemp -d "$cache/unpacking.XXXXXX")
  tar -xzf "$source.tar.gz" -C "$unpacked" --strip-components 1
  mv "$unpacked" "$source"
fi

# A build that is already there may be a GPU one, and is left alone.
if ! pip install --no-index "llama-cpp-python>=$version" 2>/dev/null; then
  if ! compgen -G "$wheels/*.whl" >/dev/null; then
    CMAKE_ARGS="$flags -DCMAKE_PROJECT_llama.cpp_INCLUDE=$PWD/ci/llama-only.cmake" \
      pip wheel --no-deps --no-build-isolation --wheel-dir "$wheels" "$source"
  fi
  pip install "$wheels"/*.whl
fi

export LLAMA_CPP_SOURCE=$source/vendor/llama.cpp OMP_NUM_THREADS=1 TQDM_DISABLE=1
"$python" -m tests.support.gguf_files
"$python" -m pytest -m "gguf${QUICK:+ and not slow}" -n "${JOBS:-2}" --dist loadfile tests/gguf "$@"
