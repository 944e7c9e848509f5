#!/usr/bin/env bash
# ci/matrix.sh [--quick | CELL...]: by default every cell that needs no GPU, JOBS at a time.
# The long `million`, `windows` and `agents` run only by name. `--quick` is for `.ci/run`.
. "$(dirname "$0")/cell.sh"

# The longest first. The two that install into the base environment are kept far apart.
quicker=(opencl browser wheel nvrtc hiprtc ocloc numpy workflow)
if [ $# = 0 ]; then
  set -- triton gguf quantisers formats architectures sycl-gpu-paths sycl ray dialects oclgrind "${quicker[@]}"
elif [ "$1" = --quick ]; then
  export QUICK=1
  set -- triton gguf "${quicker[@]}"
fi

run_cell() {
  local log=.cells/$1.log
  if "ci/$1.sh" >"$log" 2>&1; then
    printf '%-16s passed in %s s\n' "$1" "$SECONDS"
  else
    printf '%s\n%-16s FAILED in %s s; all of its output is in %s\n' "$(tail -n 60 "$log")" "$1" "$SECONDS" "$log"
    return 1
  fi
}
export -f run_cell
cores=$(env -u OMP_NUM_THREADS nproc) # it would take that variable for the answer
# shellcheck disable=SC2016
printf '%s\n' "$@" | xargs -P "${JOBS:-$cores}" -n 1 bash -c 'run_cell "$1"' -
