#!/bin/sh
# Style, types and import directions. Takes the folder that holds the tools.
set -eu
bin=${1:-.venv/bin}
"$bin/ruff" check .
"$bin/ruff" format --check .
"$bin/mypy"
"$bin/lint-imports"
