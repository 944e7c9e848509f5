#!/usr/bin/env bash
# The reference alone: it gives this release's digest, and the same tokens in any layout.
. "$(dirname "$0")/cell.sh"

strata check --backend numpy
pytest tests/backends/test_agreement.py --backend numpy
