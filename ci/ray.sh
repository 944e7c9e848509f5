#!/usr/bin/env bash
# The Ray cell: a real two-node cluster, in a network namespace that has only loopback.
# Its process namespace ends with the tests, and so does every process of the cluster.
# shellcheck source=ci/cell.sh
. "$(dirname "$0")/cell.sh"

need_command ip iproute2
"$python" -m pip --quiet --disable-pip-version-check install "ray>=2.40"

export HF_HUB_OFFLINE=1
exec unshare --map-root-user --net --pid --mount-proc --kill-child \
  bash -c 'ip link set lo up && "$@"; exit' - "$python" -m pytest -m ray tests/server/test_ray.py "$@"
