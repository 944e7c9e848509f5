name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: tests, Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/install
        with:
          python: ${{ matrix.python }}
      - run: make test lint
      - run: ci/numpy.sh

  cell:
    name: ${{ matrix.cell }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        cell: [million, opencl, sycl, sycl-gpu-paths, oclgrind, dialects, nvrtc, hiprtc, ocloc, triton, architectures, gguf, quantisers, formats, ray, browser, wheel, workflow]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/install
      - if: matrix.cell == 'hiprtc' || matrix.cell == 'workflow'
        uses: mamba-org/setup-micromamba@v2
      - if: matrix.cell == 'ray' # it makes namespaces, which Ubuntu forbids by default
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: ci/${{ matrix.cell }}.sh ${{ (matrix.cell == 'sycl-gpu-paths' || matrix.cell == 'triton') && 'all' || '' }}
      - if: matrix.cell == 'gguf'
        uses: actions/upload-artifact@v4
        with:
          name: smol-gguf
          path: ~/.cache/strata-tests/gguf/smol-Q8_0.gguf
          include-hidden-files: true
          retention-days: 1

  windows:
    needs: cell # for the GGUF file
    if: ${{ !cancelled() }}
    runs-on: windows-2025
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - uses: actions/download-artifact@v4
        with:
          name: smol-gguf
          path: ~/.cache/strata-tests/gguf
      - run: pip install -e ".[gguf]" anthropic filelock httpx hypothesis openai pytest
      - run: strata check
      - run: grep -v '^#' ci/windows-tests.txt | xargs python -m pytest

  # The repository variable GPU_BACKENDS lists those that have a runner, as in ["cuda", "hip"].
  # A runner is labelled with its backend, and its python3 has the vendor's PyTorch and extra.
  gpu:
    name: ${{ matrix.backend }} on a GPU
    if: vars.GPU_BACKENDS != '' && github.event_name != 'pull_request'
    runs-on: [self-hosted, "${{ matrix.backend }}"]
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(vars.GPU_BACKENDS) }}
    steps:
      - uses: actions/checkout@v4
      - run: |
          python3 -m venv --system-site-packages .venv
          .venv/bin/pip install -e ".[test]"
      - run: ci/gpu.sh "$BACKEND"
        env:
          BACKEND: ${{ matrix.backend }}
