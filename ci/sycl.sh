#!/usr/bin/env bash
# SYCL on Intel's CPU runtime, as a user gets it: the kernels' tests, the suite and a real model.
. "$(dirname "$0")/cell.sh"
use_packages sycl dpctl intel-opencl-rt

pytest tests/kernels tests/backends/test_{agreement,sycl,real_model}.py --backend sycl -m "not gpu"
