"""Many clients at once, while clients leave, the guard fires and engines are killed."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.support.served import FIRE, Served, user, wait_for

CLIENTS = 32


def request(number, rng):
    """A grammar makes any model say this request's own words."""
    words = f"reply {number} of {number * 7919}"
    form = {"type": "json_schema", "schema": {"const": words}}
    messages = [{"role": "system", "content": f"Team {number % 5}. " * 8}, *user(f"Say {number}")]
    route, body = rng.choice(
        [
            ("chat/completions", {"messages": messages, "response_format": form}),
            ("messages", {"messages": messages, "output_config": {"format": form}}),
            ("responses", {"input": messages, "text": {"format": form}}),
        ]
    )
    return route, body | {"stream": rng.random() < 0.7}, json.dumps(words)


def text_in(data):
    if "choices" in data:
        return "".join(
            (c.get("delta") or c.get("message", {})).get("content", "") for c in data["choices"]
        )
    if data.get("type") == "response.output_text.delta":
        return data["delta"]
    if data.get("type") == "content_block_delta":
        return data["delta"]["text"]
    blocks = [part for item in data.get("output", [data]) for part in item.get("content", [])]
    return "".join(block["text"] for block in blocks)


def one_request(client, number):
    """Returns how it ended."""
    rng = random.Random(number)
    route, body, expected = request(number, rng)
    leaves_after = rng.randrange(1, 8) if body["stream"] and rng.random() < 0.2 else None
    events = []
    with client.stream("POST", f"/v1/{route}", json=body) as response:
        assert response.status_code in (200, 503), response.read()
        for line in response.iter_lines():
            if line.startswith(("{", "data: {")):
                events.append(json.loads(line.removeprefix("data: ")))
                if len(events) == leaves_after:
                    break
    text = "".join(map(text_in, events))
    assert expected.startswith(text)
    if len(events) == leaves_after:
        return "left"
    (ending,) = [event for event in events if event.get("strata") or event.get("error")]
    if ending.get("error"):
        return "error"
    assert ending["strata"]["cause"] == "nonfinite" or text == expected
    return ending["strata"]["cause"]


def footprint(server):
    process = psutil.Process(server.process.pid)
    wait_for(lambda: server.metric("replicas_ready") == 2, 300)
    wait_for(lambda: len(process.net_connections()) <= 2)  # the listener, and the one that asks
    return process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()


def round_of(server, numbers, victim):
    """Kills one engine midway."""
    with (
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        pending = [pool.submit(one_request, client, number) for number in numbers]
        pending[len(pending) // 2].exception()
        with suppress(psutil.NoSuchProcess):
            server.engines()[victim].kill()
        return Counter(each.result() for each in pending)


def soak(requests, rounds, **served):
    inject = ",".join(map(str, range(15, 20_000, 97)))
    with Served("--replicas=2", "--slots=4", f"--nan-inject={inject}", **served) as server:
        endings, footprints, size = Counter(), [], requests // rounds
        for index in range(rounds):
            # The first engine has the faults, so it is killed last.
            victim = 0 if index == rounds - 1 else -1
            endings += round_of(server, range(index * size, (index + 1) * size), victim)
            footprints.append(footprint(server))
        print(dict(endings), f"fires: {server.log.count(FIRE)}", "MiB, threads, files:", footprints)

        assert server.metric("requests_total") == endings.total() == requests
        assert server.metric("requests_running") == server.metric("requests_waiting") == 0
        assert server.metric("engine_restarts_total") == rounds and len(server.engines()) == 2
        assert endings["eos"] > requests / 2 and endings["left"] and server.metric("fires_total")
    (memory, threads, files), last = footprints[0], footprints[-1]
    assert last[0] < memory + 10 and last[1] <= threads + 2 and last[2] <= files + 1


def test_a_short_soak():
    soak(160, 2)


@pytest.mark.slow
def test_the_full_soak_on_a_small_model():
    from tests.support.seeded import folder

    soak(2000, 5, model=folder())
