#!/usr/bin/env bash
# SYCL on Intel's CPU runtime: the kernels' tests, the suite and a real model.
. "$(dirname "$0")/cell.sh"
use_packages sycl dpctl intel-opencl-rt

# It more than doubles the time of a build, and blocks have one thread here. `million` keeps it on.
export CL_CONFIG_USE_VECTORIZER=false
pytest tests/kernels tests/backends/test_{agreement,sycl,real_model}.py --backend sycl -m "not gpu"
