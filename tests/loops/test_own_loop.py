"""The decode loop that the docs offer for copying, run on a small model."""

import re
from pathlib import Path

import pytest
import torch

from strata import LoopBreaker, NonFiniteError, Sampling
from tests.support import seeded

PAGE = Path(__file__).parents[2] / "docs" / "internals" / "sampler.md"


@pytest.fixture(scope="module")
def decode():
    example = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[-1]
    names = {}
    exec(example, names)
    return names["decode"]


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_drafts_change_neither_the_reply_nor_the_bans(decode, temperature):
    model, passes = seeded.build("llama").eval(), []
    model.register_forward_hook(lambda *_: passes.append(1))
    sampling = Sampling(temperature=temperature, seed=3, logit_bias={20: 30, 21: 30})

    def run(max_drafts):
        passes.clear()
        breaker = LoopBreaker(min_run=4, span=4)
        reply = decode(model, [9], sampling, breaker, end=2, max_tokens=60, max_drafts=max_drafts)
        return reply, breaker.loops, len(passes)

    (plain, loops, plain_passes), (drafted, _, drafted_passes) = run(0), run(3)
    assert drafted == plain and loops > 0 and drafted_passes < plain_passes == 60


def test_poison_is_reported(decode):
    model = seeded.build("llama").eval()
    model.get_input_embeddings().weight.data[9] = torch.nan
    with pytest.raises(NonFiniteError):
        decode(model, [9], Sampling(), LoopBreaker(), end=2, max_tokens=5)
