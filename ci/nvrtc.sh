#!/usr/bin/env bash
# Real compiles by NVIDIA's run-time compiler, which needs no driver.
. "$(dirname "$0")/cell.sh"
# The loader looks for the library only in its own environment.
use_packages nvrtc --ignore-installed --no-deps cuda-pathfinder "cuda-bindings==13.*" "nvidia-cuda-nvrtc==13.*"

"$python" ci/compile.py nvrtc sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120
