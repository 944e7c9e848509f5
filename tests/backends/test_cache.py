import subprocess
import sys
from pathlib import Path

import pytest

from strata.errors import BackendError
from strata.kernels.cache import cached

DAMAGES = {
    "empty": lambda entry: b"",
    "cut short": lambda entry: entry[:-1],
    "a bit flipped": lambda entry: entry[:-1] + bytes([entry[-1] ^ 1]),
    "zeroed": lambda entry: bytes(len(entry)),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels-1"


def test_a_binary_is_built_once_for_each_key():
    assert cached(("a", "bc"), lambda: b"first") == b"first"
    assert cached(("a", "bc"), lambda: b"again") == b"first"
    assert cached(("ab", "c"), lambda: b"other") == b"other"


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_replaced(folder, damage):
    cached(["key"], lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(DAMAGES[damage](entry.read_bytes()))
    assert cached(["key"], lambda: b"second") == b"second"
    assert cached(["key"], lambda: b"third") == b"second"


def test_an_entry_under_another_name_is_not_served(folder):
    cached(["one"], lambda: b"one")
    cached(["two"], lambda: b"two")
    first, second = folder.iterdir()
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)
    assert cached(["one"], lambda: b"rebuilt") == b"rebuilt"


def test_a_failed_build_leaves_nothing():
    def fail():
        raise BackendError("no compiler")

    with pytest.raises(BackendError):
        cached(["key"], fail)
    assert cached(["key"], lambda: b"built") == b"built"


def test_a_folder_that_cannot_be_written_costs_one_warning(folder, caplog):
    folder.write_text("a file is in the way")
    assert [cached([key], key.encode) for key in "ab"] == [b"a", b"b"]
    assert caplog.text.count("set STRATA_CACHE_DIR") == 1


def test_the_folder_stops_growing(folder):
    for number in range(270):
        cached([str(number)], lambda: b"binary")
    assert len(list(folder.iterdir())) == 256


def test_processes_that_start_together_each_get_a_whole_binary(folder):
    script = """if True:
        import sys
        from strata.kernels.cache import cached
        sys.stdin.read()
        for key in "abcdefgh":
            binary = cached([key], lambda: sys.argv[1].encode() * 2_000_000)
            assert binary == binary[:1] * 2_000_000
    """
    processes = [
        subprocess.Popen([sys.executable, "-c", script, mark], stdin=subprocess.PIPE)
        for mark in "1234"
    ]
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 4
    assert len(list(folder.iterdir())) == 8


@pytest.mark.slow
def test_a_backend_survives_starting_twice_at_once_and_then_damage(backend, tmp_path, monkeypatch):
    for variable in ("XDG_CACHE_HOME", "CUPY_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    script = f"""if True:
        import numpy, strata
        logits = numpy.eye(2, 300, 5, "float32")
        picks = strata.Sampler("{backend}").sample(logits, strata.Sampling(temperature=0))
        assert picks.tokens == [5, 6]
    """
    command = [sys.executable, "-c", script]
    assert [each.wait() for each in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.write_bytes(file.read_bytes()[:500])
    subprocess.run(command, check=True)
