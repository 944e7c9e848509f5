#!/usr/bin/env bash
# What an Intel GPU would run, on Intel's CPU runtime: threaded kernels, from source and from
# SPIR-V, with sub-groups of 8 (Arc A-series) and of 16 (later ones).
. "$(dirname "$0")/cell.sh"
use_packages sycl dpctl intel-opencl-rt
need_command ocloc intel-opencl-icd

# This compiler takes up to a minute for a build. So each path gets one, and only the argument
# `all` crosses both forms with both sizes.
suite() { pytest tests/backends/test_agreement.py --backend "sycl-$1-on-cpu" -k "$2" --examples 100; }
suite source8 dense16
suite spirv16 dense32
if [ "${1:-}" = all ]; then
  suite source16 few_teams
  suite spirv8 float32
fi
