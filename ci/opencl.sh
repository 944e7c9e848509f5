#!/usr/bin/env bash
# OpenCL on PoCL: a million draws, the suite, and a real model.
. "$(dirname "$0")/cell.sh"

strata check --backend opencl --draws 1000000
pytest tests/backends/test_{agreement,cache,real_model}.py --backend opencl -m ""
