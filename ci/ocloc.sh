#!/usr/bin/env bash
# A real compile for Arc by Intel's offline compiler, from the SPIR-V that Level Zero would get.
. "$(dirname "$0")/cell.sh"
need_command ocloc intel-opencl-icd

"$python" ci/compile.py ocloc acm-g10
