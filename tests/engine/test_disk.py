"""The disk tier. A new engine on the same folder stands for a restart."""

import errno
import os
import subprocess
import sys

import pytest

from strata import LLM, InputError, Sampling
from strata.engine import disk
from tests.support import seeded
from tests.support.driver import Driver
from tests.support.scripted import EOS, KINDS, babbles, scripted_engine

SYSTEM = [*range(50, 89), EOS]
PROMPT = [*SYSTEM, *range(100, 119), EOS, 1, 9]
REPLY = Driver(scripted_engine(babbles)).run(PROMPT).tokens


def started(folder, kind="paged", **options):
    return Driver(scripted_engine(babbles, cache_dir=folder, **KINDS[kind] | options))


def files(folder):
    return sorted(folder.glob("strata-kv-1/*"), key=lambda file: -file.stat().st_mtime_ns)


def reuse_after_restart(folder, kind="paged", **options):
    result = started(folder, kind, **options).run(PROMPT)
    assert result.tokens == REPLY
    return result.reused


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_and_its_system_prompt_survive_a_restart(kind, tmp_path):
    assert [reuse_after_restart(tmp_path, kind) for _ in range(2)] == [0, 60]
    assert started(tmp_path, kind).run([*SYSTEM, 7, 7]).reused == len(SYSTEM)


def test_replicas_share_the_folder_while_they_run(tmp_path):
    first, second = started(tmp_path), started(tmp_path)
    second.run([7] * 20)
    first.run(PROMPT)
    assert second.run(PROMPT).reused == 60


def test_a_request_does_not_wait_for_anothers_load(tmp_path):
    reuse_after_restart(tmp_path)
    run = started(tmp_path, slots=2)
    run.engine.transfers.copier.held = True
    loading = run.submit(PROMPT)
    assert run.run([7] * 20).tokens and loading.reused is None


def test_looking_a_preempted_request_up_does_not_bring_it_back_too_soon(tmp_path):
    run = started(tmp_path, slots=2)
    run.model.out_of_memory = lambda feeds: len(feeds) > 1
    results = [run.submit([first] * 4, 30) for first in (20, 21)]
    for _ in range(100):
        run.step()
    assert all(result.end for result in results) and run.engine.scheduler.preemptions == 1


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGES = {
    "empty": lambda data, other: b"",
    "cut": lambda data, other: data[:-1],
    "longer": lambda data, other: data + b"\0",
    "a bit of data": lambda data, other: flip(data, 64),
    "a later version": lambda data, other: flip(data, 9),
    "another entry": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("kind", "reused"), [("paged", 48), ("hybrid", 40)])
def test_a_damaged_page_is_a_miss_and_is_written_again(damage, kind, reused, tmp_path):
    reuse_after_restart(tmp_path, kind)
    pages = [file for file in files(tmp_path) if file.suffix == ".page"]
    pages[12].write_bytes(DAMAGES[damage](pages[12].read_bytes(), pages[11].read_bytes()))
    assert [reuse_after_restart(tmp_path, kind) for _ in range(2)] == [reused, 60]


@pytest.mark.parametrize("kind", ["hybrid", "whole", "recurrent"])
def test_a_damaged_snapshot_leads_to_the_one_before(kind, tmp_path):
    reuse_after_restart(tmp_path, kind)
    last = max(tmp_path.glob("*/*.state"), key=lambda file: file.stat().st_size)
    last.write_bytes(flip(last.read_bytes(), 64))
    assert [reuse_after_restart(tmp_path, kind) for _ in range(2)] == [len(SYSTEM), 60]


@pytest.mark.parametrize("kind", ["paged", "recurrent"])
def test_state_with_nan_is_never_written(kind, tmp_path):
    run = started(tmp_path, kind, chunk=8, nan_guard=False)
    run.engine.transfers.writer.held = True
    result = run.submit(PROMPT, progress=True)
    run.until(lambda: len(result.events) == 3)
    run.model.poison(0, 9)
    run.finish()
    run.engine.close()
    assert len(files(tmp_path)) == (2 if kind == "paged" else 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("slow", [False, True], ids=["written", "still to be written"])
def test_a_fire_deletes_what_its_request_could_use_and_keeps_the_rest(kind, slow, tmp_path):
    other = [*range(130, 169), EOS, 9]
    run = started(tmp_path, kind)
    run.run(other)
    run.engine.transfers.writer.held = slow
    cut = run.submit(PROMPT)
    run.until(lambda: cut.tokens)
    run.model.poison(next(iter(run.engine.scheduler.running.values())).slot.index)
    run.finish()
    run.engine.transfers.writer.run()
    retry = run.run(PROMPT)
    assert (cut.end.cause, retry.reused, retry.tokens) == ("nonfinite", 0, REPLY)
    assert run.run(other).reused == 40


def test_a_write_that_is_under_way_at_a_fire_is_not_kept(tmp_path, monkeypatch):
    run = started(tmp_path)
    writer = run.engine.transfers.writer
    writer.held = True
    cut = run.submit(PROMPT)
    run.until(lambda: cut.tokens)

    def fire_meanwhile(blob, *, page):
        for sequence in run.engine.scheduler.running.values():
            run.model.poison(sequence.slot.index)
        run.finish()
        return True

    monkeypatch.setattr(run.model, "is_finite", fire_meanwhile)  # between the read and the write
    writer.run()
    assert cut.end.cause == "nonfinite" and not files(tmp_path)


def test_the_limit_evicts_the_oldest_conversation_from_its_end_and_only_own_files(tmp_path):
    run = started(tmp_path, cache_dir_mib=1, token_bytes=8000)  # room for 32 pages
    strangers = [tmp_path / f"{'0' * 64}.page", tmp_path / "strata-kv-1" / "notes.page"]
    for stranger in strangers:
        stranger.write_bytes(b"mine")
        os.utime(stranger, (0, 0))
    for first in 20, 21, 22:
        run.run([first] * 48, 1)
        assert sum(file.stat().st_size for file in files(tmp_path)) <= 2**20
    assert all(stranger.read_bytes() == b"mine" for stranger in strangers)
    reused = [
        started(tmp_path, token_bytes=8000).run([first] * 49, 1).reused for first in (22, 21, 20)
    ]
    assert reused[:2] == [48, 48] and 24 <= reused[2] <= 32


def test_a_prompt_larger_than_the_limit_keeps_its_start(tmp_path):
    for expected in 0, 128:
        run = started(tmp_path, cache_dir_mib=1, token_bytes=8000)
        assert run.run([20] * 400, 1).reused == expected


def test_a_full_disk_costs_one_warning(tmp_path, monkeypatch, caplog):
    def full(path, flags):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk, "_open_privately", full)
    assert reuse_after_restart(tmp_path) == 0
    [warning] = caplog.messages
    assert "No space left" in warning and files(tmp_path) == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_entries_are_private_and_a_bad_folder_is_named(tmp_path):
    (tmp_path / "strata-kv-1").mkdir(mode=0o777)
    reuse_after_restart(tmp_path)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}
    with pytest.raises(InputError, match=r"--cache-dir: cannot use .*\.page"):
        started(files(tmp_path)[0])


KILLED = """
import os, signal, sys
from strata.engine.disk import Disk
from tests.support.driver import Driver
from tests.support.scripted import babbles, scripted_engine

def trace(frame, event, argument):
    global lines
    lines -= event == "line"
    if not lines:
        os.kill(os.getpid(), signal.SIGKILL)
    return trace

def write(*arguments, **options):
    global written
    sys.settrace(trace if written == 3 else None)
    real(*arguments, **options)
    written += 1

real, Disk.write, written = Disk.write, write, 0
for lines in range(1, 400, 11):
    if not os.fork():
        Driver(scripted_engine(babbles, cache_dir=f"{sys.argv[1]}/{lines}")).run(range(50, 71), 1)
        os._exit(0)
    if not os.wait()[1]:
        break
    print(lines, flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_a_kill_anywhere_in_a_write_loses_only_that_entry(tmp_path):
    said = subprocess.check_output([sys.executable, "-c", KILLED, tmp_path], text=True)
    killed = said.split()
    assert len(killed) >= 10 and list(tmp_path.rglob("*.tmp"))
    assert {reuse_after_restart(tmp_path / lines) for lines in killed} == {12, 16}


def test_a_killed_writers_file_is_swept_away_later(tmp_path):
    (folder := tmp_path / "strata-kv-1").mkdir()
    old, new = (folder / f"{'0' * 64}.page.{digit * 16}.tmp" for digit in "01")
    old.touch(), new.touch(), os.utime(old, (0, 0))
    reuse_after_restart(tmp_path)
    assert (old.exists(), new.exists()) == (False, True)


@pytest.mark.parametrize("kind", ["llama", "hybrid", "sliding", "mamba2", "gpt-neo", "mamba"])
def test_a_real_model_restarts_from_disk_unless_its_weights_or_arithmetic_differ(kind, tmp_path):
    def reply(**options):
        with LLM(model, device="cpu", cache_dir=tmp_path / "cache", **options) as llm:
            return llm.chat("tide " * 80, Sampling(temperature=1, seed=1), max_tokens=8)

    model = seeded.write(kind, tmp_path / "model")
    cold, warm = reply(), reply()
    assert (cold.reused_tokens, warm.tokens) == (0, cold.tokens) and warm.reused_tokens >= 400
    if kind == "llama":
        assert reply(dtype="bfloat16").reused_tokens == reply(kv_dtype="int8").reused_tokens == 0
        seeded.write(kind, model, seed=1)
        assert reply().reused_tokens == 0
