"""One client against the others: what it sends must not stall, starve or end their replies."""

import json
import platform
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support.hostile import case_folded, held_to, optional_letters, strict_tools, words
from tests.support.puppet import BABBLE, NAN, kill, say, slowly, stall
from tests.support.served import Served, is_gone, user, wait_for
from tests.support.stopping import ask_to_stop

ENDLESS = held_to(case_folded(3700))  # 30 KB, and a minute to compile


@pytest.fixture(scope="module")
def nan_file(tmp_path_factory):
    return tmp_path_factory.mktemp("puppet") / "nan"


@pytest.fixture(scope="module")
def shared(nan_file):
    flags = ("--slots=3", "--max-queue=4", "--engine-timeout=2", "--context=120000")
    with Served(*flags, template="hermes", env={"PUPPET_NAN": str(nan_file)}) as served:
        yield served


@pytest.fixture
def served(shared):
    wait_for(lambda: shared.metric("replicas_ready") and not shared.metric("requests_running"))
    return shared


@contextmanager
def pending(server, content="Hi", **fields):
    """A request whose client hangs up at the end of the block."""
    body = json.dumps({"messages": user(content)} | fields).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
        client.sendall(f"{head}\r\n\r\n".encode() + body)
        yield client


def text(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def busy_workers(server):
    """Those that have spent more than starting takes."""
    workers = [each for engine in server.engines() for each in engine.children()]
    return [each for each in workers if not is_gone(each) and sum(each.cpu_times()[:2]) > 1]


def test_a_grammar_takes_no_slot_while_it_compiles_and_a_hang_up_stops_it(served):
    restarts = served.metric("engine_restarts_total")
    with pending(served, n=31, **ENDLESS), pending(served, **ENDLESS):
        (worker,) = wait_for(lambda: busy_workers(served))
        assert served.metric("requests_running") == served.metric("requests_waiting") == 0
        assert text(served.post(say("plain"))) == "plain"
        assert text(served.post("Hi", **held_to({"const": 7}))) == "7"
        assert served.http.get("/health").status_code == 200 and not is_gone(worker)
    wait_for(lambda: is_gone(worker), 5)
    assert served.metric("engine_restarts_total") == restarts


def test_a_bad_schema_gets_its_400_even_as_a_stream_behind_a_full_house(served):
    with pending(served, slowly("a")), pending(served, slowly("b")), pending(served, slowly("c")):
        wait_for(lambda: served.metric("requests_running") == 3)
        response = served.post("Hi", stream=True, **held_to({"type": "string", "pattern": "("}))
        assert response.status_code == 400 and "grammar" in response.text


def test_costly_schemas_that_the_caps_allow_are_answered(served):
    assert json.loads(text(served.post("Hi", **held_to(words())))) in words()["enum"]
    response = served.post("Hi", n=31, max_tokens=2, **held_to(case_folded(30)))
    assert len(response.json()["choices"]) == 31


@pytest.mark.slow
def test_five_hundred_strict_tools_are_enforced(served):
    call = (
        '<tool_call>\n{"name": "tool499", "arguments": {"path499": "a", "limit": 1}}\n</tool_call>'
    )
    tools = strict_tools()
    response = served.post(say(call), tools=tools, tool_choice="required")
    assert (
        response.json()["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "tool499"
    )


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (held_to(optional_letters()), "grammar cannot be used"),
        ({"model": "m" * 2_000_000, "n": 128, "stream": True}, "at most 256"),
    ],
    ids=["pattern", "model"],
)
def test_what_would_take_gigabytes_is_refused_before_it_has_a_slot(served, fields, named):
    started = served.metric("queue_seconds_count")
    response = served.post("Hi", **fields)
    assert response.status_code == 400 and named in response.text
    assert served.metric("queue_seconds_count") == started


def test_many_choices_are_one_request_and_give_up_slots_to_others(served):
    with ThreadPoolExecutor() as pool:
        with pending(served, slowly("ab"), n=128):  # none of its choices ever ends
            wait_for(lambda: served.metric("requests_running") == 3)
            assert served.metric("requests_waiting") == 0
            others = pool.map(lambda word: text(served.post(say(word))), "wxyz")
            assert list(others) == list("wxyz")
        wait_for(lambda: served.metric("requests_running") == 0)


def test_a_choice_that_gave_up_its_slot_says_the_same(served):
    fields = {"n": 4, "seed": 3, "temperature": 1, "max_tokens": 400, "presence_penalty": 0.5}
    alone = served.post(BABBLE, **fields).json()
    attempts = served.metric("queue_seconds_count")
    with ThreadPoolExecutor() as pool:
        crowded, others = pool.submit(served.post, BABBLE, **fields), 0
        while not crowded.done():
            others += text(served.post(say("a"))) == "a"
    assert crowded.result().json()["choices"] == alone["choices"]
    assert served.metric("queue_seconds_count") > attempts + 4 + others


@pytest.mark.parametrize("after", [pytest.param(0, marks=pytest.mark.slow), 30])
def test_a_request_that_kills_two_engines_is_refused_and_no_other_is_lost(served, after):
    restarts = served.metric("engine_restarts_total")
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(served.post, slowly(word), max_tokens=300) for word in ("ab", "cde")]
        wait_for(lambda: served.metric("requests_running") == 2)
        refusals = [served.post(kill(after)) for _ in range(3)]
        assert [text(each.result()) for each in others] == ["ab" * 150, "cde" * 100]
    for refusal in refusals:
        assert refusal.json()["error"]["code"] == "fatal_request"
        assert (refusal.status_code, refusal.headers["x-should-retry"]) == (500, "false")
    assert served.metric("engine_restarts_total") == restarts + 2


def test_a_sampled_reply_under_a_grammar_survives_kills_unchanged(served):
    schema = {"type": "string", "pattern": "^[a-m]{400}$"}
    fields = {"seed": 1, "temperature": 1, "frequency_penalty": 0.01, "extra_body": held_to(schema)}
    expected, pieces = served.chat(BABBLE, **fields).choices[0].message.content, []
    for chunk in served.chat(BABBLE, stream=True, **fields):
        pieces.append(chunk.choices[0].delta.content or "")
        if len(pieces) == 5:
            (engine,) = served.engines()
            workers = engine.children()
            engine.kill()
    assert "".join(pieces) == expected and chunk.strata["retries"] == 1
    wait_for(lambda: all(map(is_gone, workers)), 5)


def test_health_tells_bad_weights_from_a_bad_prompt(served, nan_file):
    assert served.post(NAN).status_code == 503
    wait_for(lambda: served.http.get("/health").status_code == 200, 5)
    nan_file.touch()
    try:
        assert served.post("Hi").status_code == 503
        for restart in (False, True):  # a new engine is probed before any request has failed
            if restart:
                served.engines()[0].kill()
                wait_for(lambda: "loading" in served.http.get("/health").text)
                wait_for(lambda: "loading" not in served.http.get("/health").text)
            health = served.http.get("/health")
            assert health.status_code == 503 and "non-finite" in health.json()["reason"]
    finally:
        nan_file.unlink()
    assert text(served.post("Hi")) == "ok" and served.http.get("/health").status_code == 200


def test_health_tells_of_a_stuck_engine_before_it_is_replaced(served):
    with pending(served, stall(600)):
        health = wait_for(lambda: (found := served.http.get("/health")).is_error and found)
    assert health.json()["replicas"] == ["stuck"] and "no progress" in health.json()["reason"]


def test_a_suspended_server_keeps_its_engine(served):
    engines = served.engines()
    stream = served.chat(slowly("ab"), stream=True, max_tokens=100)
    for each in (psutil.Process(served.process.pid), *engines):
        each.suspend()
    time.sleep(2.5)
    for each in (psutil.Process(served.process.pid), *engines):
        each.resume()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "ab" * 50
    assert served.engines() == engines


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are not tuned")
def test_what_large_requests_have_freed_goes_back_to_the_system():
    with Served() as server:
        assert text(server.post("Hi")) == "ok"
        processes = [psutil.Process(server.process.pid), *server.engines()]
        before = [each.memory_info().rss for each in processes]
        for _ in range(2):  # glibc maps the first large blocks apart, and learns not to
            assert text(server.post("Hi", unknown="x" * 12_000_000)) == "ok"
            # Escaped in the engine's protocol, so that its reading thread takes tens of MiB.
            assert text(server.post("Hi", **held_to(words())))

        def kept():
            return [each.memory_info().rss - at for each, at in zip(processes, before, strict=True)]

        wait_for(lambda: max(kept()) < 16 * 2**20, 15)  # with an arena a thread, 35 and more


def test_a_second_signal_ends_the_server_whatever_is_compiling():
    with Served("--drain-timeout=600") as server, pending(server, **ENDLESS):
        children = [*wait_for(lambda: busy_workers(server)), *server.engines()]
        ask_to_stop(server.process)
        wait_for(lambda: "stopping" in server.log)
        ask_to_stop(server.process)
        assert server.process.wait(10) == 0
        wait_for(lambda: all(map(is_gone, children)), 5)
