"""What an engine keeps of requests that have ended."""

import gc
import tracemalloc

from strata.sampling import Sampling
from tests.support.driver import Driver
from tests.support.scripted import VOCAB, babbles, scripted_engine


def test_biases_are_not_kept():
    run = Driver(scripted_engine(babbles))

    def held_after(seeds):
        for seed in seeds:
            bias = dict.fromkeys(range(VOCAB), seed / 1000)
            run.run([20], 2, sampling=Sampling(temperature=1, seed=seed, logit_bias=bias))
        run.results.clear()
        run.model.passes.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = held_after(range(5)), held_after(range(5, 105))
    finally:
        tracemalloc.stop()
    assert after - before < 100 * VOCAB * 8  # keeping an entry would take 8 bytes at the least
