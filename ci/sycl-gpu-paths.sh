#!/usr/bin/env bash
# What an Intel GPU would run, on Intel's CPU runtime: threaded kernels, from source and from
# SPIR-V, through local memory (sub-groups of 16) and through sub-group primitives (32).
. "$(dirname "$0")/cell.sh"
use_packages sycl dpctl intel-opencl-rt
need_command ocloc intel-opencl-icd

# This compiler is slow, so each path gets one build.
suite() { pytest tests/backends/test_agreement.py --backend "sycl-$1-on-cpu" -k "$2" --examples 100; }
suite source16 few_teams
suite source32 dense16
suite spirv16 dense32
suite spirv32 float32
