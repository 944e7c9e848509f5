#!/usr/bin/env bash
# Real compiles by AMD's run-time compiler, which needs no GPU.
. "$(dirname "$0")/cell.sh"
need_conda hip hip-runtime-amd=6.3.3

HIPRTC=$cells/hip/lib/libhiprtc.so "$python" ci/compile.py hiprtc gfx90a gfx942 gfx1100 gfx1201
