"""Hypothesis drives the whole policy: pages, tiers, preemption, drafts, faults and cancels."""

import random
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from strata import Sampler, Sampling
from strata.config import Config
from strata.core.cache.orders import Load, Offload
from strata.core.cache.tree import page_keys
from strata.core.loops.markers import Markers
from strata.core.request import Done, Failed, Request, Reused, Token, Undone
from strata.core.steering import Steering
from strata.engine.disk import Disk
from strata.engine.rows import with_bans
from strata.errors import OutOfMemoryError
from tests.support.driver import Driver
from tests.support.scripted import EOS, KINDS, TOKENIZER, babbles, scripted_engine

CONTEXT, REPEATS, LOOP_MIN, LOOP_SPAN = 72, 14, 6, 10
ALPHABET = [10, 11, 12, 13, TOKENIZER.vocabulary.controls["</think>"]]
SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0, repetition_penalty=1.3, presence_penalty=0.2),
    Sampling(temperature=0.6, seed=1),
    Sampling(temperature=1, top_k=3, frequency_penalty=0.1, logit_bias={EOS: 51}, seed=2),
]


def script(tokens):
    """With so short a memory it soon loops, which gives drafts, look-aheads and bans work to do."""
    return babbles(tokens, memory=2, alphabet=ALPHABET)


def fallible(tokens):
    if len(tokens) % 13 == 0:
        return script(tokens) * np.nan
    return script(tokens if len(tokens) % 5 else tokens[:1])


def reference(request):
    """The reply and its cause, one token at a time, with no cache, slot or draft."""
    sampler = Sampler(backend="numpy")
    config = Config(loop_break_min=LOOP_MIN, loop_break_span=LOOP_SPAN)
    steering = Steering(request, config, Markers.from_tokenizer(TOKENIZER))
    prompt, reply = list(request.tokens), []
    while True:
        ban = {"ban": steering.ban, "ban_bias": steering.bias}
        sampling = with_bans(request.sampling, steering.also_banned, steering.bias)
        logits, position = script(prompt + reply)[None], len(prompt + reply)
        picks = sampler.sample(
            logits, sampling, positions=[position], prompt=prompt, reply=reply, **ban
        )
        reply.append(int(picks.tokens[0]))
        ends = {
            "eos": reply[-1] == EOS,
            "loop": steering.push(reply[-1]) == "loop",
            "repeat": reply[-REPEATS:] == reply[-1:] * REPEATS,
            "max_tokens": len(reply) == request.max_new and not steering.undoes,
            "context": position + 1 == CONTEXT and not steering.undoes,
        }
        if cause := next((cause for cause, reached in ends.items() if reached), None):
            return reply, cause
        if count := steering.undoes:
            reply, dropped = reply[:-count], reply[-count]
            steering.undo(dropped, reply)


class EngineUnderTest(RuleBasedStateMachine):
    seen: set

    @initialize(
        slots=st.sampled_from([3, 2, 1]),
        spec=st.sampled_from([4, 8, 2, 1]),
        chunk=st.sampled_from([9, 3, 64]),
        kind=st.sampled_from(list(KINDS.values())),
        pool=st.sampled_from([CONTEXT, CONTEXT + 20, None]),
        kv_cache_mib=st.sampled_from([1, 1, None]),
        page_tokens=st.sampled_from([4, 1, 16]),
        cached_tokens=st.sampled_from([150, 40, 1]),
        on_disk=st.sampled_from([True, False]),
        slow_copies=st.booleans(),
        overlap=st.sampled_from(["runs_ahead", "pipeline_windows", None]),
        proposer=st.sampled_from(["head", "draft", None]),
        guesses=st.sampled_from([script, fallible]),
        nan_inject=st.sampled_from([[], [45], [25], [12], [3, 70]]),
    )
    def start(
        self, kind, cached_tokens, on_disk, slow_copies, proposer, guesses, overlap, **options
    ):
        if overlap:
            options[overlap] = True
        if proposer:
            options[proposer] = guesses
        self.folder = tempfile.TemporaryDirectory()
        self.driver = Driver(
            scripted_engine(
                script,
                context=CONTEXT,
                conversation_cache_mib=int(cached_tokens > 1),
                token_bytes=2**20 // max(cached_tokens, 40) // 8 * 8,
                cache_dir=self.folder.name if on_disk else None,
                repeat_stop_tokens=REPEATS,
                loop_break_min=LOOP_MIN,
                loop_break_span=LOOP_SPAN,
                **kind,
                **options,
            )
        )
        self.engine, self.model = self.driver.engine, self.driver.model
        self.cache = self.engine.scheduler.cache
        transfers = self.engine.transfers
        self.threads = [transfers.copier, transfers.offloader, transfers.finder, transfers.writer]
        for thread in self.threads:
            thread.held = slow_copies
        if on_disk:
            transfers.disk.read = self.read_from_disk
        transfers.wait = lambda seconds: [thread.run(1) for thread in self.threads[:3]]
        self.requests, self.cancelled = [], set()
        self.fires = []
        self.may_fire = bool(options["nan_inject"])
        self.may_fail = False

    @rule(
        earlier=st.integers(0, 9),
        shared=st.sampled_from([50, 30, 12, 5, 0]),
        new=st.lists(st.sampled_from(ALPHABET), min_size=1, max_size=20),
        max_new=st.sampled_from([60, 6, 1]),
        sampling=st.sampled_from(SAMPLINGS),
        loop_break=st.sampled_from(["on", "strong", "off"]),
        steps=st.integers(0, 12),
    )
    def submit(self, earlier, shared, new, steps, **fields):
        """A prompt that begins with some of an earlier conversation."""
        start = []
        if self.requests:
            key = earlier % len(self.requests)
            start = [*self.requests[key].tokens, *self.driver.results[key].tokens][:shared]
        self.requests.append(Request(tokens=start + new, **fields))
        self.driver.submit(self.requests[-1])
        self.run(steps)

    @rule(roll=st.integers(0, 999))
    def fan_out(self, roll):
        """Long requests at once, as an agent's subagents come, so that pages run out."""
        dice = random.Random(roll)
        for _ in range(3):
            new = dice.choices(ALPHABET, k=dice.randint(1, 20))
            fields = {"max_new": 40, "sampling": dice.choice(SAMPLINGS)}
            fields["loop_break"] = dice.choice(["off", "off", "strong"])
            self.submit(
                dice.randrange(9), dice.choice([0, 20, 45]), new, dice.randrange(9), **fields
            )

    @precondition(lambda self: self.engine.busy)
    @rule(steps=st.integers(1, 40))
    def run(self, steps):
        for _ in range(steps):
            if self.engine.busy:
                self.step()

    @precondition(lambda self: self.requests)
    @rule(back=st.integers(0, 3))
    def cancel(self, back):
        key = (-1 - back) % len(self.requests)
        self.cancelled.add(key)
        self.engine.cancel(key)

    @rule(jobs=st.lists(st.integers(0, 4), min_size=4, max_size=4))
    def work_in_the_background(self, jobs):
        for thread, count in zip(self.threads, jobs, strict=True):
            thread.run(count)

    @precondition(lambda self: len(self.requests) > 1)
    @rule(where=st.sampled_from(["slot", "page", "host", "disk"]), pick=st.integers(0, 999))
    def do_damage(self, where, pick):
        if where == "disk":
            for file in sorted(Path(self.folder.name).glob("*/*"))[pick % 5 :: 5]:
                file.write_bytes(file.read_bytes()[:-1] + b"!")
            return
        copies = [each.host.data for each in self.owners() if each.host]
        places = {
            "slot": self.model.states,
            "page": list(self.model.pool),
            "host": [self.model.unpack(data) for data in copies if data is not None],
        }
        if held := [cells for cells in places[where] if cells["checked"].any()]:
            held[pick % len(held)]["nan"][0] = self.may_fire = True

    @precondition(lambda self: self.engine.busy)
    @rule(call=st.sampled_from(["begin", "restorer", "snapshot", "read_pages"]))
    def run_out_of_memory(self, call):
        self.may_fail |= call == "begin"
        with mock.patch.object(self.model, call, side_effect=OutOfMemoryError("out of memory")):
            self.step()
            self.step()

    def step(self):
        events = self.engine.step()
        emitting = {key for key, event in events if isinstance(event, Token)}
        for key, event in events:
            self.driver.results[key].add(event)  # refuses an event after the closing one
            if isinstance(event, Reused) and key in self.engine.scheduler.running:
                self.check_reuse(key, event.count)
            elif isinstance(event, Done) and event.cause == "nonfinite":
                assert self.may_fire
                assert key not in emitting, "a flagged window emitted a token"
                tokens = [*self.requests[key].tokens, *self.driver.results[key].tokens]
                keys = page_keys(tokens, self.model.page_tokens)
                self.fires.append((next(self.model.clock), set(keys)))
                draft_model = getattr(self.engine.proposers[-1], "model", None)
                assert not draft_model or not any(draft_model.lengths)
        self.no_page_is_lost_or_shared_by_mistake()

    def read_from_disk(self, entry):
        """What no fired request could have used may outlive a fire, so it counts as new."""
        blob = Disk.read(self.engine.transfers.disk, entry)
        if blob is not None and self.fires:
            born = self.model.unpack(blob)["born"]
            condemned = max((when for when, keys in self.fires if entry.key in keys), default=0)
            self.seen.update(["disk after a fire"] * bool((born < self.fires[-1][0]).any()))
            born[born > condemned] = next(self.model.clock)
        return blob

    def check_reuse(self, key, count):
        slot, tokens = self.engine.scheduler.running[key].slot, self.requests[key].tokens
        for cells in self.model.cells(slot.index, slot.pages):
            assert cells["token"].tolist() == tokens[:count]
            for moment, _ in self.fires:
                assert (cells["born"] > moment).all(), "state outlived a fire"

    def owners(self):
        nodes = [self.cache.tiers.tree.root]
        for node in nodes:
            nodes += node.children
        return [*nodes[1:], *self.cache.tiers.snapshots]

    def no_page_is_lost_or_shared_by_mistake(self):
        tiers, holders = self.cache.tiers, Counter()
        holders.update(page for slot in self.cache.slots for page in slot.pages)
        holders.update(getattr(owner, "page", None) for owner in self.owners())
        for transfer in [*tiers.transfers, *self.engine.transfers._under_way.values()]:
            if isinstance(transfer, Load | Offload):
                self.seen.add(type(transfer).__name__)
        holders.update(
            [*tiers.leaving, *(page for load in self.cache.loads for page, _ in load.pages)]
        )
        assert tiers.pool.references == [holders[page] for page in range(self.model.pages)]
        assert tiers.pool.free == tiers.pool.references[: tiers.pool.opened].count(0)
        for slot in self.cache.slots:
            written = slot.pages[len(slot.tokens) // self.model.page_tokens :]
            assert slot.load or all(holders[page] == 1 for page in written)

    @invariant()
    def the_budget_holds_and_the_tree_has_no_dead_branch(self):
        owners, tiers = self.owners(), self.cache.tiers
        held = sum(owner.host.nbytes for owner in owners if owner.host)
        assert held <= tiers.host_bytes <= self.cache.capacity.host_bytes
        assert self.cache.loads or held == tiers.host_bytes
        nodes = owners[: len(owners) - len(tiers.snapshots)]
        assert all(node.has_page or node.children or node.snapshots for node in nodes)

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        for _ in range(20_000):
            if self.engine.busy:
                self.step()
        assert not self.engine.busy and not self.model.open
        self.engine.close()
        self.folder.cleanup()
        self.seen.update(["preemption"] * bool(self.engine.scheduler.preemptions))
        for key, result in enumerate(self.driver.results):
            self.check_reply(key, result)

    def check_reply(self, key, result):
        reply, cause = reference(self.requests[key])
        assert result.tokens == reply[: len(result.tokens)]
        if isinstance(result.end, Failed):
            assert self.may_fail and isinstance(result.end.error, OutOfMemoryError)
            self.seen.add("out of memory")
            return
        done = result.end
        assert done.generated == len(result.tokens)
        if done.cause == "cancel":
            assert key in self.cancelled
        elif done.cause != "nonfinite":
            assert (result.tokens, done.cause) == (reply, cause)
        met = {
            done.cause: True,
            "reuse": done.reused,
            "undo": any(isinstance(event, Undone) for event in result.events),
            "drafts in break mode": done.accepted and done.loops_broken,
            "MTP drafts": self.model.mtp and done.accepted,
            "right look-ahead": self.model.overlaps > self.model.discards and done.accepted,
            "wrong look-ahead": self.model.discards,
            "awaited pick": any(feed.awaits_pick for each in self.model.passes for feed in each),
        }
        self.seen.update(name for name, happened in met.items() if happened)


def explore(examples, search=0):
    seen = set()
    machine = seed(search)(type("Machine", (EngineUnderTest,), {"seen": seen}))
    limits = settings(
        max_examples=examples,
        stateful_step_count=24,
        deadline=None,
        phases=[Phase.generate],  # shrinking one of these runs takes minutes
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=limits)
    return seen


def test_the_policy_holds_on_every_path():
    causes = {"eos", "max_tokens", "context", "nonfinite", "cancel", "out of memory"}
    drafts = {"drafts in break mode", "MTP drafts", "right look-ahead", "wrong look-ahead"}
    drafts.add("awaited pick")
    cache = {"reuse", "undo", "Offload", "Load", "preemption", "disk after a fire"}
    unseen = causes | drafts | cache
    # Hypothesis draws on the source's constants too, so any edit can move a rare path.
    for search in range(8):
        if not (unseen := unseen - explore(25, search)):
            break
    assert not unseen


@pytest.mark.slow
def test_the_policy_holds_in_a_long_search():
    assert "nonfinite" in explore(1000)
