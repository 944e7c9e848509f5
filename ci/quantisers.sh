#!/usr/bin/env bash
# Quantised safetensors checkpoints, made and unpacked by each format's own library.
. "$(dirname "$0")/cell.sh"

pytest -m slow tests/models/test_quantised.py # before any of them is there

torch=$("$python" -c 'from importlib.metadata import version; print(version("torch"))')
use_packages quantisers "torch==$torch" llmcompressor==0.15.0 nvidia-modelopt==0.49.0 \
  defuser device-smi logbar protobuf pypcre threadpoolctl tokenicer torchao zstandard
# These two ask for another PyTorch and for Triton, and need neither on the CPU.
"$python" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps \
  gptqmodel==7.7.0 autoawq==0.2.9

export GPTQMODEL_CPU_WORKERS=2 # with two cores its default is fewer than it needs
export GPTQMODEL_DISABLE_PACK_EXT=1 TORCHDYNAMO_DISABLE=1 # compiling would take minutes
pytest -m quantisers tests/quantisers "$@"
