"""`strata check` and `strata devices`."""

import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from strata.cli.app import main
from strata.errors import BackendError
from strata.kernels import recipe
from strata.kernels.backends import REFERENCE, Backend, open_backend
from strata.kernels.window import Status
from strata.tools.conformance import check
from strata.tools.conformance.case import run
from strata.tools.conformance.rounds import round_of


def strata(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(arguments))
    return ending.value.code, *capsys.readouterr()


@pytest.fixture
def without_dpctl(monkeypatch):
    monkeypatch.setitem(sys.modules, "dpctl", None)


def test_check_ends_with_the_digest_of_this_release(backend, capsys):
    code, out, _ = strata(capsys, "check", "--backend", backend)
    assert code == 0
    assert [backend, "0", check.FIRST_ROUND_DIGEST] in [
        [words[0], *words[2:4]] for words in map(str.split, out.splitlines()) if words
    ]
    assert out.endswith(f"All agree. Digest: {check.FIRST_ROUND_DIGEST}\n")


def test_a_round_reaches_every_kind_of_outcome():
    cases = [case for case in round_of(0) if case.repeats == 1]
    outcomes = [run(case, open_backend(REFERENCE)) for case in cases]
    assert {status for each in outcomes for status in each.statuses} == set(Status)
    assert {count for each in outcomes for count in each.accepted} >= {-1, 0, 1, 3}
    assert sum(bool(each.exported) for each in outcomes) >= 5


def test_check_fails_when_the_reference_drifts_by_one_bit(monkeypatch, capsys):
    *others, last = recipe.POWER_TERMS
    monkeypatch.setattr(recipe, "POWER_TERMS", (*others, float(np.nextafter(last, 1, dtype="f4"))))
    code, out, err = strata(capsys, "check", "--backend", "numpy")
    assert code == 1
    assert "All agree" not in out
    assert f"not {check.FIRST_ROUND_DIGEST}" in err


class Unguarded(Backend):
    def picker(self, *, vocab, max_rows, guard):
        return super().picker(vocab=vocab, max_rows=max_rows, guard=False)


class Crashing(Backend):
    def picker(self, **_):
        raise BackendError("the device is lost")


def test_a_wrong_or_broken_backend_is_reported_beside_the_others():
    reference, wrong, broken = check.check_all([Unguarded("wrong"), Crashing("broken")])
    assert reference.mismatches == 0
    assert wrong.mismatches > 1
    assert wrong.digest != reference.digest
    assert re.fullmatch(r"round 0, case .*: statuses\[\d+\] is [02], not 1", wrong.first_mismatch)
    assert broken.mismatches == 1
    assert broken.first_mismatch.endswith("the device is lost")


def test_check_never_skips_a_backend_that_is_asked_for(without_dpctl, capsys):
    code, out, err = strata(capsys, "check", "--backend", "numpy,sycl")
    assert (code, out) == (1, "")
    assert "pip install dpctl" in err


def test_check_with_no_flags_is_a_whole_report_and_names_a_wrong_operator(monkeypatch, capsys):
    """The CPU stands in for a GPU, and the plain operators for Triton's."""
    from strata.models.pytorch import ops, specimens, trial
    from strata.models.pytorch.ops import plain

    twins = {name: getattr(plain, name) for name in trial.OPERATORS}
    twins["project"] = lambda *arguments: -plain.project(*arguments)
    shape = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64}
    monkeypatch.setattr(ops, "fused", SimpleNamespace(**twins), raising=False)
    monkeypatch.setattr(specimens, "SPECIMENS", {"Tiny": shape | {"num_attention_heads": 2}})
    monkeypatch.setattr("strata.cli.check._usable_gpus", lambda required: ["cpu"])
    monkeypatch.setattr("strata.kernels.backends.backend_names", lambda: [REFERENCE])
    code, out, err = strata(capsys, "check", "--draws", "1")
    rows = [line.split() for line in out.splitlines() if line]
    assert code == 1
    assert {"PyTorch", "System", "Backend"} <= {row[0] for row in rows}
    assert ["cpu", "project", "FAILED"] in rows
    assert ["cpu", "add_norm", "0e+00"] in rows
    assert "project on cpu: its results are wrong" in err


def test_devices_notices_a_gpu_that_pytorch_counts_and_cannot_start(monkeypatch, capsys):
    def refuse(*shape, device):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.ones", refuse)
    code, out, _ = strata(capsys, "devices")
    assert code == 0
    assert re.search("cuda:0: unusable: .*too old.*update NVIDIA's driver.*/cu126", out)


def test_check_refuses_an_unknown_backend(capsys):
    code, _, err = strata(capsys, "check", "--backend", "metal")
    assert code == 2
    assert "not 'metal'" in err


def test_devices_lists_each_backend_or_how_to_get_it(without_dpctl, capsys):
    code, out, _ = strata(capsys, "devices")
    lines = dict(line.split(maxsplit=1) for line in out.splitlines() if line[0] != " ")
    assert code == 0
    assert lines.keys() >= {"numpy", "cuda", "hip", "opencl", "sycl", "PyTorch", "GGUF"}
    assert lines["numpy"] == "0: CPU"
    assert lines["sycl"] == "unavailable: the sycl backend needs dpctl: pip install dpctl"
