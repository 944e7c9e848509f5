#!/usr/bin/env bash
# ci/triton.sh [all]: the model's kernels run in the interpreter, and compile for absent cards.
# Triton 3.6 builds for every card. The newest does so only with `all`, which adds Intel's Triton.
. "$(dirname "$0")/cell.sh"
base=$python
export TRITON_CACHE_DIR=$cells/triton-cache

use_packages triton --upgrade triton # 3.6's interpreter does not run beside NumPy 2.4
TRITON_INTERPRET=1 pytest -m triton tests/fused/test_interpreter.py -k "${QUICK:+not mtp_head}"
[ -z "${QUICK:-}" ] || exit 0 # each card takes minutes

cards="(sm_86 or gfx1100) and not every_layout"
pytest -m triton tests/fused/test_compile.py -k "$([ "${1:-}" = all ] || echo "$cards")"

python=$base
use_packages triton-3.6 'triton==3.6.*'
pytest -m triton tests/fused/test_compile.py

if [ "${1:-}" = all ]; then
  python=$base
  use_packages triton-xpu triton-xpu==3.3.0b1 # the newest on PyPI
  pytest -m triton tests/fused/test_intel.py
fi
