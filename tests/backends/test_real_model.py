"""`strata run` writes the same reply through every backend."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def reply(backend):
    flags = "--temperature 0.9 --top-p 0.95 --repetition-penalty 1.1 --seed 3 --max-tokens 24"
    command = [sys.executable, "-m", "strata", "run", "Describe the sea.", "--json", *flags.split()]
    command += ["--model", MODEL, "--dtype", "float32", "--spec", "1", "--backend", backend]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("they are copied") <= 1
    return json.loads(done.stdout)


def test_a_real_model_says_what_it_says_on_numpy(backend):
    ours, reference = reply(backend), reply("numpy")
    assert ours["backend"] == backend
    assert len(ours["tokens"]) == 24
    assert ours["tokens"] == reference["tokens"]
