#!/usr/bin/env bash
# A million draws on PoCL and on Intel's CPU runtime. Together, so that the reference runs once.
. "$(dirname "$0")/cell.sh"
use_packages sycl dpctl intel-opencl-rt

strata check --backend opencl,sycl --draws 1000000
