r"""Files that this code wrote. In a folder with the tiny model as `tiny`, it ran:

strata bench --model tiny --backend numpy --context 512 --prompt-tokens 8 --depth 64 \
    --label laptop --case greedy --rows 1 -o bench.json
strata replay calls.json --model tiny --json >replay.json
"""

import json
import shutil
import struct
import zlib
from pathlib import Path

from strata import LLM, Sampling
from tests.release.c7d89de.test_stored_formats import key_paths, leaves, read, shows


def test_bench_shows_a_stored_conversation(command, stored):
    [conversation] = read(stored / "bench.json")["conversations"]
    text = command("bench", "compare", stored / "bench.json", "--markdown").out
    figures = [value for key, value in conversation.items() if key != "model"]
    assert len(figures) == 5 and all(shows(text, figure, "tiny") for figure in figures)


def test_bench_writes_a_conversation(command, stored, tiny_model):
    words = """--backend numpy --device cpu --context 512 --prompt-tokens 8 --depth 64 --case greedy
        --rows 1 -o new.json"""
    command("bench", "--model", tiny_model, *words.split())
    [new], [old] = read("new.json")["conversations"], read(stored / "bench.json")["conversations"]
    assert key_paths(old) <= key_paths(new) and new["depth"] == 64


def test_replay_gives_every_stored_value(command, stored, tiny_model):
    shutil.copy(stored / "calls.json", ".")
    new = dict(
        leaves(json.loads(command("replay", "calls.json", "--model", tiny_model, "--json").out))
    )
    old = dict(leaves(read(stored / "replay.json")))
    assert old["cycles", 0, "period"] == 1
    assert {path: new.get(path, "missing") for path in old} == old


def test_the_cache_folder(tiny_model, tmp_path):
    """An entry's name follows the release, so another release's entries are only misses."""

    def reused():
        with LLM(tiny_model, device="cpu", context=256, cache_dir=str(tmp_path)) as llm:
            return llm.complete("x" * 100, Sampling(temperature=0), max_tokens=1).reused_tokens

    assert reused() == 0 and reused() >= 64
    entries = list(Path(tmp_path, "strata-kv-1").iterdir())
    assert entries
    for entry in entries:
        content = entry.read_bytes()
        data = content[64:]
        checksum = zlib.crc32(entry.name.encode() + data)
        assert content[:64] == struct.pack("<8sIIQ40x", b"STRATAKV", 1, checksum, len(data))
        entry.write_bytes(content[:8] + struct.pack("<I", 2) + content[12:])
    assert reused() == 0
