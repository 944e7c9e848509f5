"""What the server costs: its rate against the bare engine's, and its own CPU time a token.

python -m benchmarks.server [MODEL]
"""

import os
import statistics
import subprocess
import sys
import time

import psutil

from strata.core.request import Done, Request, Token
from strata.engine.lines import Generate, format_command, parse_output
from strata.models.text import load_tokenizer
from tests.support.served import Served, user

PROMPT, TOKENS, PAIRS = "Write a long story about a lighthouse.", 48, 5
LENGTHS = (500, 4000)
ROUTES = ("chat/completions", "responses", "messages")


def through_server(server, route, prompt, tokens):
    """Seconds for a streamed reply."""
    body = {"messages": user(prompt), "input": prompt, "stream": True, "temperature": 0}
    body |= {"max_tokens": tokens, "max_output_tokens": tokens, "ignore_eos": True}
    start = time.perf_counter()
    response = server.http.post(f"/v1/{route}", json=body)
    assert '"cause":"max_tokens"' in response.text
    return time.perf_counter() - start


def through_pipe(engine, ids):
    start, count = time.perf_counter(), 0
    request = Request(tokens=ids, max_new=TOKENS, ignore_eos=True)
    print(format_command(Generate(None, request)), file=engine.stdin, flush=True)
    while not isinstance(output := parse_output(engine.stdout.readline())[1], Done):
        count += isinstance(output, Token)
    assert count == TOKENS
    return time.perf_counter() - start


def rate_ratio(model):
    """The two take turns, so that both meet the same machine."""
    ids = load_tokenizer(model).chat(user(PROMPT))
    command = [sys.executable, "-m", "strata", "engine", f"--model={model}", "--spec=1"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes) as engine,
        Served("--spec=1", model=model) as server,
    ):
        pairs = [
            (through_pipe(engine, ids), through_server(server, ROUTES[0], PROMPT, TOKENS))
            for _ in range(PAIRS + 1)
        ][1:]
    bare, served = (TOKENS / statistics.median(seconds) for seconds in zip(*pairs, strict=True))
    ratio = statistics.median(alone / behind for alone, behind in pairs)
    print(f"tokens a second: engine {bare:.1f}, server {served:.1f}, median ratio {ratio:.3f}")
    return ratio


def costs():
    """The server process's CPU time, with every token arriving and leaving by itself."""
    with Served(puppet="benchmarks.metronome") as server:
        process = psutil.Process(server.process.pid)
        for route in ROUTES:
            row = []
            through_server(server, route, PROMPT, 100)
            for length in LENGTHS:
                before = sum(process.cpu_times()[:2])
                for _ in range(LENGTHS[-1] // length):
                    through_server(server, route, PROMPT, length)
                row.append(1e6 * (sum(process.cpu_times()[:2]) - before) / LENGTHS[-1])
            print(f"{route}: microseconds a token at {LENGTHS}:", *(f"{each:.0f}" for each in row))
            yield from row


def main():
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    worst, ratio = max(costs()), rate_ratio(model)
    sys.exit(worst >= 200 or ratio < 0.9)


if __name__ == "__main__":
    main()
