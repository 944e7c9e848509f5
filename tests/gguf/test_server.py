"""A GGUF file behind `strata serve`, with the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support import gguf_files
from tests.support.served import FIRE, Served, user

pytestmark = pytest.mark.gguf

POEM = user("Write a long poem about the sea.")


def text(completion):
    return completion.choices[0].message.content


def cached(completion):
    return completion.usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module")
def server():
    with Served("--slots=2", "--loop-break-min=16", model=gguf_files.smol("Q8_0")) as served:
        yield served


def test_fires_are_retried_unseen_or_end_a_reply_and_empty_the_cache():
    model = gguf_files.smol("Q4_K_M")
    with Served("--slots=2", "--spec=1", "--nan-inject=1,20", model=model) as server:
        first = server.chat(POEM, max_tokens=6)
        cut = server.chat(POEM, max_tokens=40)
        after = server.chat(POEM, max_tokens=6)
        assert server.log.count(FIRE) == 2
    assert first.strata["cause"] == "max_tokens"
    assert (cut.choices[0].finish_reason, cut.strata["cause"]) == ("length", "nonfinite")
    assert cached(cut) > 0
    assert (cached(after), text(after)) == (0, text(first))


@pytest.mark.parametrize("kind", ["llama", "qwen3.5"])
def test_mixed_slots_with_drafts_give_the_replies_of_single_requests(kind):
    def ask(seed):
        fields = {"seed": seed, "temperature": 1, "logit_bias": {"100": 50, "101": 48}}
        return text(server.chat("Hi " * seed, max_tokens=40, **fields))

    with Served("--slots=3", "--dtype=float32", model=gguf_files.seeded(kind)) as server:
        with ThreadPoolExecutor(4) as threads:
            together = list(threads.map(ask, range(1, 5)))
        assert together == list(map(ask, range(1, 5)))
    assert len(set(together)) == 4


def test_a_request_can_turn_the_loop_breaker_on(server):
    line = "I will not talk in class.\n"
    prompt = "Write this sentence 60 times:\n" + line * 8

    def complete(level):
        body = {"prompt": prompt, "max_tokens": 48, "loop_break": level}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    assert complete("off") == line * 6
    assert line * 4 not in complete("on")


def test_a_schema_is_enforced_with_the_files_vocabulary(server):
    properties = {"city": {"enum": ["Zürich", "Köln"]}, "big": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": ["city", "big"]}
    form = {"name": "city", "schema": schema | {"additionalProperties": False}}
    reply = server.chat(
        "Name a city, as JSON.",
        max_tokens=60,
        response_format={"type": "json_schema", "json_schema": form},
    )
    assert json.loads(text(reply))["city"] in ("Zürich", "Köln")


def test_the_weights_are_mapped_and_no_process_loads_pytorch(server):
    def mapped(process):
        return {Path(region.path).name for region in process.memory_maps()}

    (engine,) = server.engines()
    assert "smol-Q8_0.gguf" in mapped(engine)
    for process in engine, psutil.Process(server.process.pid):
        assert not any(name.startswith("libtorch") for name in mapped(process))
