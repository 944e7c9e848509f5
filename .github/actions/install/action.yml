name: Install
description: Strata and its test tools in .venv, with the CPU build of PyTorch
inputs:
  python:
    description: The version of Python
    default: "3.12"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python }}
        cache: pip
    - shell: bash
      run: |
        python -m venv .venv
        .venv/bin/pip install torch --index-url https://download.pytorch.org/whl/cpu
        make .venv/.installed-test
