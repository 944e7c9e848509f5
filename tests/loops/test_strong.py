"""The strong level: what it detects, what it leaves alone, and how it escalates."""

import argparse
import inspect
import itertools
import json
import random
import textwrap

import numpy as np
import pytest

from strata import LLM, LoopBreaker, Sampling
from tests.support.driver import Driver
from tests.support.scripted import EOS, TOKENIZER, VOCAB, scripted_engine

HONEST_CODE = inspect.getsource(textwrap.TextWrapper)
SENTENCE = "The river runs down to the sea, and the sea gives nothing back.\n"


def lines(make, count=300):
    dice = random.Random(0)
    return "".join(make(number, dice) + "\n" for number in range(1, count))


def states(tokenizer, text, **options):
    breaker = LoopBreaker.from_tokenizer(tokenizer, **{"level": "strong"} | options)
    for token in tokenizer.encode(text) if isinstance(text, str) else text:
        breaker.push(token)
        yield breaker


def trigger(tokenizer, text, **options):
    watched = enumerate(states(tokenizer, text, **options), 1)
    return next((number for number, breaker in watched if breaker.loops), None)


LOOPS = {
    "numbered": lines(lambda n, _: f"{n}. Luna"),
    "numbered in one line": " ".join(f"{n}. Luna" for n in range(1, 300)),
    "counted twice a line": lines(lambda n, _: f"Step {n}: go to step {n + 1}."),
    "numbered in turns": lines(lambda n, _: f"{n}) {('Luna', 'Milo', 'Bella')[n % 3]}"),
    "steps with sums": lines(
        lambda n, _: f"{n}. Now add nine to the last result, which is {n * n}."
    ),
    "nesting deeper": lines(lambda n, _: f'{"  " * n}"body": {{"port": 80, "http": {{', 90),
    "growing": lines(lambda n, _: f"nav ul{' li' * n} {{ color: red; padding: 0; }}", 24),
    "growing name": lines(lambda n, _: f"'max{'_per_user_per_device' * n}': 10,", 12),
    "near": lines(
        lambda _, dice: (
            "It is a realm of infinity, a realm of infinite mystery, a place where "
            f"all that we know is {dice.choice(['lost', 'found', 'still'])} and "
            f"{dice.choice(['time', 'light'])} has no end."
        )
    ),
}
HONEST = {
    "code": inspect.getsource(argparse)[:40_000],
    "a file given twice": HONEST_CODE + "\nHere it is again:\n" + HONEST_CODE,
    "counting to 150": ", ".join(map(str, range(151))),
    "squares": ", ".join(str(n * n) for n in range(1000)),
    "bits": lines(lambda _, dice: str(dice.choices([0, 1], k=16))),
    "decimals": lines(lambda n, dice: f"{n}.5, {dice.random():.3f} of them"),
    "table": lines(lambda n, dice: f"| {n} | in stock | {dice.randrange(100)} | no notes |"),
    "log": lines(
        lambda n, dice: (
            f"2024-05-01 12:{n // 6:02}:{n % 6}{dice.randrange(9)} INFO the health check of the "
            "main database passed and all of its replicas are in step with the leader"
        )
    ),
    "JSON": json.dumps([{"id": n, "age": n * n % 83, "ok": True} for n in range(200)], indent=2),
    "tests": lines(lambda n, _: f"def test_{n}():\n    assert square({n}) == {n * n}\n"),
}


@pytest.mark.parametrize("name", LOOPS)
def test_it_sees_what_the_exact_rule_misses(tokenizer, name):
    assert trigger(tokenizer, LOOPS[name], level="on") is None
    assert trigger(tokenizer, LOOPS[name]) < 500


RUNAWAYS = {
    "versions": json.dumps([f"{n // 10}.{n % 10}" for n in range(100, 900)]),
    "counting": ", ".join(map(str, range(1000))),
    "in steps": lines(lambda n, _: f"PORT_{n} = {250 * n}"),
    "records": json.dumps([{"id": n, "name": f"user{n}"} for n in range(200)], indent=2),
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_of_numbers_takes_three_times_as_long(tokenizer, name):
    assert 768 < trigger(tokenizer, RUNAWAYS[name]) < 900


@pytest.mark.parametrize("name", HONEST)
def test_it_leaves_honest_text_alone(tokenizer, name):
    assert not any(breaker.loops or breaker.ban for breaker in states(tokenizer, HONEST[name]))


def test_both_kinds_of_tokenizer_agree(tokenizer, their_tokenizer):
    assert trigger(their_tokenizer, LOOPS["near"]) == trigger(tokenizer, LOOPS["near"])


@pytest.mark.parametrize(("period", "at"), [(40, 296), (513, 1539), (4096, 12288), (4097, None)])
def test_long_periods(period, at):
    breaker = LoopBreaker(level="strong")
    pushed = (breaker.push(number % period) or breaker.loops for number in range(13_000))
    assert next((number for number, loops in enumerate(pushed, 1) if loops), None) == at


@pytest.mark.parametrize("opening", ["", "<think>", "```\n"])
@pytest.mark.parametrize("loop", [SENTENCE * 30, LOOPS["numbered"], "    return self.width\n" * 70])
def test_the_bans_stop_soon_after_the_loop(tokenizer, opening, loop):
    looped = tokenizer.encode(opening + loop)
    looped = looped[: trigger(tokenizer, looped) + 2]
    watched = states(tokenizer, looped + tokenizer.encode(HONEST_CODE))
    acts = [breaker.ban is not None or breaker.stop for breaker in watched]
    assert any(acts) and not any(acts[len(looped) + 64 :])


def test_a_relapse_is_seen_sooner_but_only_for_a_while(tokenizer):
    def second_trigger(between):
        start = tokenizer.encode(SENTENCE * 30) + tokenizer.encode(HONEST["code"])[:between]
        watched = states(tokenizer, start + tokenizer.encode("    x = f(x)\n" * 99))
        return next(at for at, breaker in enumerate(watched) if breaker.loops == 2) - len(start)

    assert second_trigger(200) < 100 < 200 < second_trigger(1100)


ANSWER = "It is 42."


def stubborn(opening="", cycle=SENTENCE, lead=500):
    """A model that no ban moves, though it answers once its reasoning is closed."""
    opening, cycle, answer = (TOKENIZER.encode(text) for text in (opening, cycle, ANSWER))
    closer = TOKENIZER.encode("</think>\n\n")

    def script(tokens):
        # A backend is first tried on a token of its own, with no prompt.
        reply = tokens[tokens.index(PROMPT[-1]) + 1 :] if PROMPT[-1] in tokens else []
        if closer[0] in reply and closer[0] not in cycle:
            said = len(reply) - reply.index(closer[0]) - len(closer)
            wanted = [*answer, EOS][min(max(said, 0), len(answer))]
        else:
            wanted = next(
                itertools.islice(itertools.chain(opening, itertools.cycle(cycle)), len(reply), None)
            )
        row = np.zeros(VOCAB, np.float32)
        row[wanted] = lead
        return row

    return script


PROMPT = TOKENIZER.encode("?")


def reply_of(script, prompt=PROMPT, **options):
    result = Driver(scripted_engine(script, loop_break="strong", **options)).run(prompt, 2000)
    return TOKENIZER.decode(result.tokens), result.end.cause


@pytest.mark.parametrize("hold", [0, 1024])
def test_a_turn_is_ended_after_a_sentence(hold):
    text, cause = reply_of(stubborn(), loop_break_hold=hold)
    assert cause == "eos" and text.rstrip().endswith("back.") and len(text) < 700


@pytest.mark.parametrize(("prompt", "opening"), [("?", "<think>"), ("<think>?", "")])
def test_a_loop_in_reasoning_is_followed_by_an_answer(prompt, opening):
    text, cause = reply_of(stubborn(opening), TOKENIZER.encode(prompt))
    assert cause == "eos" and text.endswith(f"back.\n</think>\n\n{ANSWER}")


def test_a_fence_is_closed_before_the_reasoning():
    text, _ = reply_of(stubborn("<think>```\n", "x = x + y\n"))
    assert text.endswith(f"x = x + y\n```\n\n</think>\n\n{ANSWER}")


def test_half_a_tool_call_is_not_closed():
    text, cause = reply_of(stubborn('<tool_call>{"text": "'))
    assert cause == "loop" and "</tool_call>" not in text


@pytest.mark.parametrize("cycle", [SENTENCE, "<think>Hm.</think>So. ", "```\nx\n```\n"])
def test_a_model_that_cannot_be_steered_is_stopped(cycle):
    text, cause = reply_of(stubborn(cycle=cycle, lead=1e6))
    assert cause == "loop" and len(text) < 2000


@pytest.mark.parametrize(
    "options", [{"spec": 8}, {"spec": 8, "draft": stubborn("<think>")}, {"pipeline_windows": True}]
)
@pytest.mark.parametrize("lead", [30, 500])
def test_drafts_and_backends_do_not_change_it(options, lead, backend):
    script = stubborn("<think>", lead=lead)
    assert reply_of(script, backend=backend, **options) == reply_of(script, spec=1)


@pytest.mark.slow
def test_a_real_loop_ends_and_a_good_reply_is_untouched(model_name):
    def ask(question, level):
        with LLM(model_name, dtype="float32", loop_break=level) as llm:
            messages = [{"role": "user", "content": question}]
            return llm.chat(messages, Sampling(temperature=0), max_tokens=640)

    question = "Think step by step, and check every step: is 1009 a prime number?"
    assert [ask(question, level).finish_reason for level in ("on", "strong")] == ["length", "stop"]
    assert ask("What is a prime?", "strong").tokens == ask("What is a prime?", "off").tokens
