#!/usr/bin/env bash
# The threaded OpenCL kernels in a simulator that reports races, overruns and divergent barriers.
. "$(dirname "$0")/cell.sh"
need_command oclgrind oclgrind

log=$cells/oclgrind-findings.txt
rm -f "$log"
# Its optimiser and its inliner make instructions that its interpreter lacks.
export PYOPENCL_BUILD_OPTIONS="-cl-opt-disable -Dalways_inline=noinline"
oclgrind --data-races --num-threads 1 --max-errors 5 --log "$log" \
  "$python" -m pytest -q -p no:cacheprovider tests/backends/test_paths.py --backend opencl-on-oclgrind ||
  echo "The tests failed." >>"$log"
# Oclgrind exits with 0 whatever it finds.
if [ -s "$log" ]; then
  cat "$log"
  exit 1
fi
