#!/usr/bin/env bash
# The CUDA and HIP dialects, executed on the CPU at 32 and 64 lanes.
. "$(dirname "$0")/cell.sh"
need_command g++ g++

pytest tests/backends/test_{emulator,paths}.py --backend cuda-on-cpu,hip32-on-cpu,hip64-on-cpu -m ""
suite() { pytest tests/backends/test_agreement.py --backend "$1-on-cpu" -k "$2" --examples 40 --max-vocab 50257; }
suite cuda "dense16 or float32 or large_k"
suite hip32 "few_teams"
suite hip64 "dense32 or one_team or unguarded"
pytest tests/kernels/test_{history,interface}.py --backend cuda-on-cpu -k "steady or each_use"
