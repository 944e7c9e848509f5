#!/usr/bin/env bash
# Checks the GitHub workflow.
. "$(dirname "$0")/cell.sh"
need_conda actionlint actionlint

"$cells/actionlint/bin/actionlint" .github/workflows/*.yml
