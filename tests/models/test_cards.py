"""On a GPU: real shapes with the tiles of smaller cards, and captures that fail."""

import numpy as np
import pytest
import torch

from strata.config import Config
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.models.pytorch import specimens, trial
from tests.support import seeded
from tests.support.contract import run, tokens

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", specimens.SPECIMENS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_operators_and_graphs_pass_with_room_to_spare(name, dtype):
    runner = specimens.build(name, torch.device("cuda:0"), dtype)
    findings = trial.fuse(runner, runner.parts[0], capture=True)
    print(name, dtype, {each.name: each.fault or f"{each.error:.1e}" for each in findings})
    assert findings[-1].name == "graph"
    assert [each for each in findings if each.fault] == []
    spare = 2 if name == "Gemma 4" else 4  # its scores are not scaled down, so rounding grows
    assert max(each.error for each in findings) < trial.TOLERANCES[dtype] / spare


def test_a_capture_that_fails_loses_only_the_graphs(caplog, may_fall_back):
    model = load_model(Config(model=seeded.folder("hybrid"), device="cuda", dtype="float32"))
    feed = Feed(0, tokens(3), 3)
    expected = run(model, feed, kept=[0])
    operators = model.parts[0].site.operators
    project = operators.project

    def waiting(rows, *others):
        rows.sum().item()
        return project(rows, *others)

    operators.project = waiting
    for _ in range(3):
        np.testing.assert_array_equal(run(model, feed, kept=[0]), expected)
    assert caplog.text.count("a graph capture failed") == 1
    model.close()
    torch.cuda.empty_cache()
