"""The prefix cache as agents meet it: `python -m benchmarks.cache CASE...`.

`turns`, `agents`, `offload` and `hybrid` need a GPU, and use seeded weights in bfloat16 at a real
model's shape. `restart` and `int8` use a real model on any device.
"""

import argparse
import inspect
import os
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from benchmarks.captured import engine_round, prompt, seeded_runner, seeded_tokenizer
from strata import LLM
from strata.config import Config
from strata.core.request import Request
from strata.engine.disk import Disk, private_folder
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.text import load_tokenizer
from tests.support.contract import run
from tests.support.driver import Driver

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DENSE, HYBRID = "qwen3-8b", "qwen3.5-27b"


def ask(driver, tokens, max_new=1):
    return driver.submit(Request(tokens=tokens, max_new=max_new, ignore_eos=True))


def first_token(driver, tokens, max_new=1):
    """Milliseconds, and the whole result."""
    start = time.perf_counter()
    result = ask(driver, tokens, max_new)
    driver.until(lambda: result.tokens)
    waited = 1000 * (time.perf_counter() - start)
    driver.until(lambda: result.end)
    return waited, result


def dense(slots, pool, **options):
    model = seeded_runner(DENSE, context=32768, slots=slots, pool=pool)
    driver = Driver(engine_round(model, seeded_tokenizer(DENSE), **options))
    for length in 3000, 100, 100:
        first_token(driver, prompt(length), 4)
    return driver


def turns():
    driver = dense(slots=4, pool=4 * 32768)
    histories = [prompt(20_000) for _ in range(5)]
    for turn in range(1, 4):
        waits, hits = [], 0
        for history in histories:
            waited, result = first_token(driver, history, 32)
            hits += result.reused >= len(history) - 101
            history += result.tokens + prompt(100)
            waits.append(waited)
        print(f"turn {turn}: {hits} of 5 hit; {np.mean(waits):.0f} ms, at most {max(waits):.0f}")


def agents():
    driver, common = dense(slots=32, pool=4 * 32768), prompt(16_384)
    driver.engine.scheduler.cache.drop_all()
    start = time.perf_counter()
    results = [ask(driver, common + prompt(2048), 400) for _ in range(32)]
    driver.until(lambda: all(result.tokens for result in results))
    model, scheduler = driver.model, driver.engine.scheduler
    used = model.pages - scheduler.cache.tiers.pool.free
    apart = sum(len(sequence.slot.pages) for sequence in scheduler.running.values())
    print(
        f"{len(scheduler.running)} agents run after {time.perf_counter() - start:.1f} s in "
        f"{used * model.page_bytes / 2**30:.1f} GiB: {used / apart:.1%} of separate copies"
    )


def offload():
    """The pool holds one long conversation, so the two take turns through host memory."""
    driver = dense(slots=2, pool=24_000, conversation_cache_mib=8192)
    histories = [prompt(20_000) for _ in range(2)]
    for history in histories:
        first_token(driver, history)
    stream = ask(driver, prompt(100), 2000)
    driver.until(lambda: len(stream.tokens) > 20)

    def gaps(condition):
        moments = [time.perf_counter()]
        while not condition():
            before = len(stream.tokens)
            driver.step()
            moments += [time.perf_counter()] * (len(stream.tokens) > before)
        return [1000 * (later - earlier) for earlier, later in pairwise(moments)]

    usual = np.median(gaps(lambda: len(stream.tokens) > 100))
    for history in histories:
        result = ask(driver, history)
        found = gaps(lambda result=result: result.reused is not None)
        driver.until(lambda result=result: result.end)
        print(
            f"{result.reused} tokens swapped in {sum(found):.0f} ms; a stream's gaps meanwhile: "
            f"median {np.median(found):.1f} ms, longest {max(found):.1f}, usually {usual:.1f}"
        )


def leave_page_cache(folder):
    os.sync()
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restarts(start):
    """`start(folder)` starts an engine, asks it, and gives its first token's wait and its reuse."""
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        cold, _ = start(folder)
        size = sum(path.stat().st_size for path in Path(folder).glob("*/*"))
        print(f"cold: {cold:.0f} ms, and {size / 2**20:.0f} MiB were written")
        for name in "a restart", "a restart, with the files out of the system's cache":
            waited, reused = start(folder)
            print(f"{name}: {waited:.0f} ms with {reused} reused, {cold / waited:.1f} times sooner")
            leave_page_cache(folder)


def hybrid():
    model, tokenizer = seeded_runner(HYBRID, context=33_000), seeded_tokenizer(HYBRID)
    tokens, replies = prompt(32_000), set()

    def start(folder):
        for store in model.parts[0].stores:
            for layer in store.layers:
                layer.data.fill_(torch.nan)
        disk = Disk(private_folder(folder), 2**35, HYBRID)
        driver = Driver(engine_round(model, tokenizer, disk=disk, conversation_cache_mib=4096))
        waited, result = first_token(driver, tokens, 8)
        driver.engine.transfers.close()
        replies.add(tuple(result.tokens))
        return waited, result.reused

    for length in 2100, 60:
        first_token(Driver(engine_round(model, tokenizer)), prompt(length), 4)
    restarts(start)
    print("the replies are", "equal" if len(replies) == 1 else "NOT equal")


def restart():
    def start(folder):
        with LLM(SMALL, cache_dir=folder, progress=False) as llm:
            llm.chat("Hi", max_tokens=1)
            began = time.perf_counter()
            reply = llm.chat(inspect.getsource(argparse)[:33_000], max_tokens=1)
            return 1000 * (time.perf_counter() - began), reply.reused_tokens

    restarts(start)


def int8():
    """Over the last 8 rows of each chunk of a text, against float32 with a float32 cache."""

    def logprobs(**options):
        model = load_model(Config(model=SMALL, progress=False, **options))
        chunks = (ids[start : start + 32] for start in range(0, len(ids), 32))
        rows = np.concatenate([run(model, Feed(0, chunk, 8)) for chunk in chunks])
        return torch.tensor(rows).double().log_softmax(-1)

    ids = load_tokenizer(SMALL).encode(inspect.getsource(argparse))[:2048]
    exact = logprobs(dtype="float32")
    for options in {"dtype": "float32", "kv_dtype": "int8"}, {"dtype": "bfloat16"}:
        found = logprobs(**options)
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        same = (exact.argmax(-1) == found.argmax(-1)).double().mean()
        print(f"{options}: KL divergence {divergence:.5f}, the same best token {same:.1%}")


def main():
    cases = {case.__name__: case for case in (turns, agents, offload, hybrid, restart, int8)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)
    for name in parser.parse_args().cases:
        print(f"{name}:", flush=True)
        cases[name]()


if __name__ == "__main__":
    main()
