"""Costly requests beside a steady stream: its longest gap, and the server's memory.

python -m benchmarks.neighbours

The model is one seeded layer with a sliding window, under a real tokenizer of 100k tokens, so a
pass takes milliseconds and hides no stall. The server is killed if its processes together pass the
memory cap. The inputs are sent in two rounds: what the first keeps may be a one-time cost, and what
the second adds is growth. It exits with 1 if an answer is not the right one or a bound is missed.
"""

import json
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import pairwise
from typing import NamedTuple

import psutil

from strata.engine.grammars.masks import IDLE_SECONDS
from tests.support import hostile
from tests.support.hostile import held_to
from tests.support.served import Served, user

TOKENIZER = "ibm-granite/granite-4.0-350m"
CAP_MIB, CACHE_MIB = 1024, 16
# That cache's budget, oneDNN's kernel for each count of rows, and first uses of code and buffers.
KEPT_MIB = CACHE_MIB + 32 + 16
GROWTH_MIB = 8
QUIET_SECONDS = 7  # longer than the server takes to trim its heap
CHAT = "/v1/chat/completions"


class Case(NamedTuple):
    name: str
    answer: int | str
    bodies: list[dict]
    """They are sent one after another."""
    path: str = CHAT
    patience: float = 300


class Row(NamedTuple):
    case: Case
    answers: set[int | str]
    start: float
    end: float
    peak: int


def write_model(path):
    from transformers import AutoTokenizer

    from tests.support import seeded

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    shape |= {"hidden_size": 16, "vocab_size": len(tokenizer), "max_position_embeddings": 2**16}
    seeded.build("sliding", eos_token_id=tokenizer.eos_token_id, **shape).save_pretrained(path)
    tokenizer.save_pretrained(path)


def chat(**fields):
    return {"messages": user("Hi"), "max_tokens": 4} | fields


def cases(round_):
    """Each round's differ a little, so that no cache spares the server their work."""

    def held(schema, **fields):
        return [chat(**fields, **held_to(schema))]

    huge = [{"messages": hostile.huge_call(9_000_000 + 12 * round_), "max_tokens": 4}]
    tools = chat(tools=hostile.strict_tools(500 + round_), tool_choice="required")
    bias = dict.fromkeys(map(str, range(49_000)), 1 + round_)
    scored = {"n": 8, "max_tokens": 1000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    endless = [chat(**held_to(hostile.case_folded(3700 + 6 * round_ + i))) for i in range(6)]
    stops = [f"{round_ + i}~" * 300 for i in range(64)]
    return [
        Case("The first grammar", 200, held({"const": f"a first answer {round_}"})),
        Case("Case-folded pattern, n=31", 200, held(hostile.case_folded(100 + round_), n=31)),
        Case("Enum of 60,000 words", 200, held(hostile.words(60_000 + round_))),
        Case("500 strict tools", 200, [tools]),
        Case("60,000 times a?", 400, held(hostile.optional_letters(60_000 + round_))),
        Case("30 KB pattern, 6 hang-ups", "left", endless, patience=0.5),
        Case("30 KB pattern, to its cap", 400, endless[:1]),
        Case("9 MB in a past call", 400, huge, "/v1/messages"),
        Case("9 MB to count_tokens", 200, huge, "/v1/messages/count_tokens"),
        Case("15 MB of empty lists", 400, [chat(unknown=[[]] * 4_000_000)]),
        Case("2 MB model name, n=128", 400, [chat(model="m" * 2_000_000, n=128, stream=True)]),
        Case("8,000 tokens, top_logprobs=20", 200, [chat(**scored)]),
        Case("49,000 biases, 12 times", 200, [chat(logit_bias=bias) for _ in range(12)]),
        Case("n=128, 64 long stops", 200, [chat(n=128, stop=stops)]),
    ]


def send(port, body, path=CHAT, patience=300):
    with closing(HTTPConnection("127.0.0.1", port, timeout=patience)) as client:
        client.request("POST", path, json.dumps(body).encode())
        try:
            response = client.getresponse()
        except TimeoutError:
            return "left"
        while response.read(2**20):
            pass
        return response.status


def steady(port, stop):
    """When each token came, reply by reply. It runs in a process that does nothing else."""
    body = chat(stream=True, max_tokens=4000, temperature=0, logit_bias={"64": 100})
    replies = []
    while not stop.is_set():
        with closing(HTTPConnection("127.0.0.1", port)) as client:
            client.request("POST", CHAT, json.dumps(body).encode())
            lines = client.getresponse()
            replies.append([time.time() for line in lines if line.startswith(b"data")])
    return replies


class Memory:
    """Resident MiB of the server and all its descendants, sampled every 50 ms."""

    def __init__(self, server):
        self._process = psutil.Process(server.process.pid)
        self.readings = {"Before any grammar": self.each()}
        self.baseline = self.peak = self.now()
        threading.Thread(target=self._watch, daemon=True).start()

    def each(self):
        """The server, its engine, and all grammar workers together."""
        sizes = []
        for process in (self._process, *self._process.children(recursive=True)):
            with suppress(psutil.Error):
                sizes.append(process.memory_info().rss >> 20)
        return [*sizes[:2], sum(sizes[2:])]

    def now(self):
        return sum(self.each())

    def _watch(self):
        with suppress(psutil.Error):
            while (now := self.now()) < self.baseline + CAP_MIB:
                self.peak = max(self.peak, now)
                time.sleep(0.05)
            print("over the memory cap", file=sys.stderr)
            self._process.kill()


def run(port, memory):
    def row(case, pause=0.2):
        memory.peak, start = memory.now(), time.time()
        answers = {send(port, body, case.path, case.patience) for body in case.bodies}
        time.sleep(pause)
        print(f"{case.name}: {time.time() - start:.1f} s", file=sys.stderr)
        return Row(case, answers, start, time.time(), memory.peak - memory.baseline)

    nothing = Case("Nothing (control)", "", [])
    rows = [row(nothing, QUIET_SECONDS)]
    for round_ in range(2):
        rows += map(row, cases(round_))
        rows.append(row(nothing, IDLE_SECONDS + QUIET_SECONDS))
        memory.readings[f"After round {round_ + 1}"] = memory.each()
    return rows


def report_gaps(rows, gaps):
    """Prints their table, and yields what was missed."""
    usual = statistics.median(b - a for a, b in gaps)
    allowed = max(5 * usual, 0.25)
    print("| Beside the stream | Answer | Seconds | Longest gap, ms | Peak MiB |")
    print("|---|---|--:|--:|--:|")
    for case, answers, start, end, peak in rows:
        longest = max((b - a for a, b in gaps if b > start and a < end), default=end - start)
        answer = ", ".join(map(str, answers))
        print(f"| {case.name} | {answer} | {end - start:.1f} | {1000 * longest:.0f} | {peak:+} |")
        if answers - {case.answer}:
            yield f"{case.name}: the answer is {answer}, not {case.answer}"
        if longest > allowed:
            yield f"{case.name}: a gap of {1000 * longest:.0f} ms"
    print(f"\nThe usual gap is {1000 * usual:.1f} ms, and {1000 * allowed:.0f} are allowed.\n")


def report_memory(readings):
    """Prints their table, and yields what was missed."""
    print("| Resident MiB | Server | Engine | Grammar workers | All |")
    print("|---|--:|--:|--:|--:|")
    for name, sizes in readings.items():
        print("|", " | ".join(map(str, [name, *sizes, sum(sizes)])), "|")
    baseline, first, second = map(sum, readings.values())
    print()
    for what, size, allowed in (
        ("kept above the baseline", max(first, second) - baseline, KEPT_MIB),
        ("added by the second round", second - first, GROWTH_MIB),
    ):
        print(f"{size:+} MiB were {what}, and {allowed} are allowed.")
        if size > allowed:
            yield f"{size} MiB were {what}"


def main():
    spawn = multiprocessing.get_context("spawn")
    flags = ("--slots=4", "--spec=1", "--repeat-stop-tokens=0", "--device=cpu", "--context=65536")
    with tempfile.TemporaryDirectory() as model, spawn.Manager() as manager, spawn.Pool(1) as pool:
        pool.apply(write_model, [model])
        with Served(*flags, f"--conversation-cache-mib={CACHE_MIB}", model=model) as server:
            port, stop = server.http.base_url.port, manager.Event()
            with ThreadPoolExecutor() as threads:
                list(threads.map(lambda _: send(port, chat(max_tokens=20)), range(4)))
            time.sleep(QUIET_SECONDS)  # or what loading has freed would count as baseline
            memory = Memory(server)
            stream = pool.apply_async(steady, [port, stop])
            rows = run(port, memory)
            stop.set()
            gaps = [(a, b) for times in stream.get() for a, b in pairwise(times)]
    missed = [*report_gaps(rows, gaps), *report_memory(memory.readings)]
    sys.exit("\n".join(f"Missed: {each}" for each in missed) or 0)


if __name__ == "__main__":
    main()
