"""The text protocol: its codec, and a real engine process over a scripted model."""

import io
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata import InputError, ModelError, Sampling
from strata.core.request import Done, Failed, Held, Progress, Request, Reused, Token, Undone
from strata.engine import lines
from strata.engine.stdio import serve
from strata.errors import OutOfMemoryError
from tests.support.driver import Driver
from tests.support.scripted import babbles, scripted_engine

CHILD = """
import sys, time
from strata.engine.stdio import serve_stdio
from tests.support.scripted import babbles, scripted_engine

def load():
    print("a library's chatter", flush=True)
    time.sleep(int(sys.argv[1]))
    return scripted_engine(babbles, context=10**6)

serve_stdio(load)
"""


def talk(text, **options):
    """The lines that follow `READY`."""
    source, sink = io.BytesIO(text if isinstance(text, bytes) else text.encode()), io.BytesIO()
    serve(scripted_engine(babbles, **options), source, sink)
    info, ready, *rest = sink.getvalue().decode().splitlines()
    assert info.startswith("INFO slots=") and ready == "READY 4096"
    return rest


def reply_to(prompt, count, **fields):
    return Driver(scripted_engine(babbles)).run(prompt, count, **fields).tokens


@pytest.fixture
def spawn():
    children = []

    def start(loading_seconds=0):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", CHILD, str(loading_seconds)]
        children.append(subprocess.Popen(command, text=True, bufsize=1, **pipes))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


def test_serial_requests_are_answered_in_turn():
    said = talk("GEN 3 20,21\nGEN 1 temperature=0.5 seed=3 logit_bias=7:100,8:-1 20,21,22\nQUIT\n")
    assert said[:4] == ["REUSED 0", *(f"T {token}" for token in reply_to([20, 21], 3))]
    done = said[4].split()
    assert (done[:3], done[5:7]) == (["DONE", "3", "2"], ["length", "cause=max_tokens"])
    assert said[5:7] == ["REUSED 2", "T 7"] and "reused=2" in said[7].split()


def test_slots_interleave():
    said = [line.split() for line in talk("BGEN 0 40 20\nBGEN 1 40 21\n", slots=2)]
    tokens = [(int(words[1]), int(words[2])) for words in said if words[0] == "BT"]
    assert tokens != sorted(tokens, key=lambda pair: pair[0])
    for slot in (0, 1):
        assert [token for owner, token in tokens if owner == slot] == reply_to([20 + slot], 40)
        assert ["BDONE", str(slot), "40", "length"] in [words[:4] for words in said]


def test_a_fire_closes_with_nonfinite():
    assert talk("GEN 3 20\n", nan_inject=[1])[1].split()[5:7] == ["nonfinite", "cause=nonfinite"]


@pytest.mark.parametrize(
    ("line", "start"),
    [
        (b"HELLO", "ERR unknown command"),
        (b"GEN 5", "ERR a request is"),
        (b"GEN x 1", "ERR cannot read max_new"),
        (b"GEN 5 1,,2", "ERR cannot read the token ids"),
        (b"GEN 5 99999", "ERR a token id"),
        (b"GEN 5 colour=red 1", "ERR unknown key 'colour'"),
        (b"GEN 5 seed=1 seed=2 1", "ERR seed is given twice"),
        (b"GEN 5 temperature=nan 1", "ERR temperature"),
        (b"GEN 5 logit_bias=1:inf 1", "ERR logit_bias"),
        (b"\xff\xfe\x00", "ERR unknown command"),
        (b"BGEN x 5 1", "ERR cannot read the slot"),
        (b"BGEN 0 5 top_p=2 1", "BERR 0 top_p"),
        (b"BGEN 1 5 1", "BERR 1 the slot"),
        (b"BSTOP -1", "BERR -1 the slot"),
        pytest.param(b"BGEN 0 5 " + b"1," * lines.MAX_LINE_BYTES, "BERR 0 the line is", id="long"),
    ],
)
def test_a_bad_line_gets_one_error_and_the_engine_goes_on(line, start):
    error, reused, *_, done = talk(line + b"\nGEN 2 20\n")
    assert error.startswith(start) and reused == "REUSED 0" and done.startswith("DONE 2 1 ")


def test_a_busy_slot_refuses_a_second_request_and_keeps_its_own():
    said = talk("BGEN 0 500 20\nBGEN 0 5 21\n")
    assert sum(line.startswith("BERR 0 slot 0 is busy") for line in said) == 1
    assert said[-1].startswith("BDONE 0 500 length")


def test_a_script_saved_on_windows_is_read():
    assert talk("\ufeffPING\r\n\r\nSTOP\r\nPING") == ["PONG", "PONG"]


@pytest.mark.parametrize(("gen", "stop"), [("GEN", "STOP"), ("BGEN 0", "BSTOP 0")])
def test_after_a_cancel_the_next_request_reads_only_its_own_tokens(gen, stop, spawn):
    child = spawn()
    outputs = (lines.parse_output(line)[1] for line in child.stdout)

    def read_reply():
        tokens = []
        while not isinstance(output := next(outputs), Done):
            tokens += [output.id] if isinstance(output, Token) else []
        return tokens, output

    child.stdin.write(f"{gen} 900000 20\n")
    first = next(output.id for output in outputs if isinstance(output, Token))
    child.stdin.write(f"{stop}\n{gen} 6 21\nQUIT\n")
    (rest, cancelled), (second, _) = read_reply(), read_reply()
    assert (cancelled.finish, cancelled.generated) == ("cancel", len(rest) + 1)
    assert ([first, *rest], second) == (reply_to([20], len(rest) + 1), reply_to([21], 6))
    assert (child.wait(60), child.stderr.read()) == (0, "a library's chatter\n")


def test_an_engine_that_nobody_reads_exits_quietly(spawn):
    child = spawn()
    child.stdin.write("GEN 900000 20\n")
    child.stdout.readline()
    child.stdout.close()
    assert (child.wait(60), child.stderr.read()) == (0, "a library's chatter\n")


@pytest.mark.skipif(sys.platform == "win32", reason="only a write tells there that nobody reads")
def test_an_engine_that_nobody_reads_exits_even_while_it_loads(spawn):
    child = spawn(loading_seconds=600)
    child.stderr.readline()
    child.stdout.close()
    assert child.wait(60) == 0


@settings(derandomize=True, deadline=None)
@given(grammar=st.text(min_size=1), slot=st.none() | st.integers(0, 9), bias=st.floats(-99, 99))
def test_a_request_survives_its_line_whatever_its_text(grammar, slot, bias):
    sampling = Sampling(temperature=0, top_k=-1, seed=2**64 - 1, logit_bias={3: bias})
    fields = {"reply_from": 1, "loop_break": "off", "logprobs": 0, "progress": True}
    fields["undone"] = {1: 7, 20: 0}
    request = Request(tokens=[1, 2], max_new=3, sampling=sampling, grammar=grammar, **fields)
    line = lines.format_command(lines.Generate(slot, request))
    assert line.isascii() and line.isprintable()
    assert lines.parse_command(line) == lines.Generate(slot, request)


@pytest.mark.parametrize("slot", [None, 3])
def test_events_survive_their_lines(slot):
    done = Done(cause="loop", generated=4, prompt_tokens=9, decode_ms=1.5, kept=True)
    counts = Reused(2), Progress(1, 2), Held(3), Undone(4, 5)
    for event in (*counts, Token(5), Token(5, -0.5, ((6, -0.25),)), done):
        assert lines.parse_output(lines.format_output(slot, event)) == (slot, event)
    for kind in (InputError, ModelError, OutOfMemoryError):
        line = lines.format_output(slot, Failed(kind("why\nT 5")))
        error = lines.parse_output(line)[1].error
        assert (type(error), str(error)) == (kind, "why T 5")
