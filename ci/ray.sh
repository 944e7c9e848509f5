#!/usr/bin/env bash
# The Ray cell: a real two-node cluster, in a network namespace that has only loopback.
# Its process namespace ends with the tests, and so does every process of the cluster.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-.venv/bin/python}
"$python" -m pip --quiet --disable-pip-version-check install "ray>=2.40"
if ! command -v ip >/dev/null; then
  echo "ci/ray.sh needs the ip command (Debian: iproute2)" >&2
  exit 1
fi

export OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1
exec unshare --map-root-user --net --pid --mount-proc --kill-child \
  bash -c 'ip link set lo up && "$@"; exit' - "$python" -m pytest -m ray tests/server/test_ray.py "$@"
