#!/usr/bin/env bash
# ci/windows.sh [PYTEST ARGUMENTS]: Windows' Python, PyTorch and llama.cpp, under Wine.
# It is too long for `make matrix`. Run ci/gguf.sh first: it leaves llama.cpp's source and a model.
. "$(dirname "$0")/cell.sh"
need_command wine "wine wine64"
need_command x86_64-w64-mingw32-g++-posix g++-mingw-w64-x86-64-posix
CONDA_SUBDIR=win-64 need_conda windows-python python=3.11
use_packages windows-tools uv cmake ninja # pip would read the packages' markers as Linux
PATH=$cells/windows-tools/bin:$PATH

home=$cells/windows-python
site=$home/Lib/site-packages
uv pip install --quiet --python "$python" --python-platform windows --python-version 3.11 \
  --target "$site" --editable . anthropic diskcache filelock httpx hypothesis openai pytest

# Rust's standard library takes random bytes from a DLL that Wine 8 lacks.
x86_64-w64-mingw32-gcc-posix -shared -x c -o "$home/bcryptprimitives.dll" - -ladvapi32 <<'C'
unsigned char SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *to, unsigned long long n) { return SystemFunction036(to, n); }
C

# PyPI has no Windows wheel of llama-cpp-python.
source=$(echo "${XDG_CACHE_HOME:-$HOME/.cache}"/strata-tests/llama-cpp-python-*/llama_cpp_python-*/)
if [ ! -f "$site/llama_cpp/lib/libllama.dll" ]; then
  build=$cells/windows-llama
  cmake -S "$source/vendor/llama.cpp" -B "$build" -G Ninja --log-level=WARNING \
    -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=x86_64 -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc-posix -DCMAKE_CXX_COMPILER=x86_64-w64-mingw32-g++-posix \
    -DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG" -DBUILD_SHARED_LIBS=ON -DGGML_OPENMP=OFF \
    -DCMAKE_C_FLAGS=-D_WIN32_WINNT=0x0601 \
    -DCMAKE_PROJECT_llama.cpp_INCLUDE="$PWD/ci/llama-only.cmake"
  cmake --build "$build" --target llama --parallel "${JOBS:-2}"
  cp -r "$source/llama_cpp" "$site"
  mkdir -p "$site/llama_cpp/lib"
  for name in libstdc++-6 libgcc_s_seh-1 libwinpthread-1; do
    cp "$(x86_64-w64-mingw32-g++-posix -print-file-name=$name.dll)" "$home"
  done
  cp "$build"/bin/*.dll "$site/llama_cpp/lib"
fi

"$python" -c 'from tests.support.gguf_files import smol; smol("Q8_0")'
export WINEPREFIX=$cells/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml="
export KMP_AFFINITY=disabled # PyTorch's OpenMP would ask for what Wine lacks
export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache} HF_HUB_OFFLINE=1
export HF_HOME=${HF_HOME:-$XDG_CACHE_HOME/huggingface}
unset PYTHONPATH
# Wine 8 gives the caller's processor time for every process, so no worker can be seen to be busy.
blind=tests/server/test_neighbours.py::test_a_grammar_takes_no_slot_while_it_compiles
# shellcheck disable=SC2046
[ $# -gt 0 ] || set -- $(grep -v '^#' ci/windows-tests.txt) --deselect "$blind"
wine "$home/python.exe" -m pytest -q -p no:cacheprovider "$@" </dev/null 2>&1 | cat
