"""What is checked before it is timed, and what a failure costs."""

import json
import math
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from strata.kernels.backends import open_backend
from strata.kernels.launcher import DevicePicker
from strata.kernels.sampler import Picks, Sampler
from strata.tools.bench import kernels, peers, survey, timing
from strata.tools.bench.cases import CASES, choose_cases
from strata.tools.bench.checks import WrongResultError, check_kept
from strata.tools.bench.memory import measure_memory
from strata.tools.bench.workload import Workload, make_logits
from strata.tools.conformance.check import FIRST_ROUND_DIGEST, check_all
from tests.support import seeded

CPU = torch.device("cpu")
SMALL = ("--backend", "numpy", "--case", "greedy", "--rows", "1", "-o", "out.json")


@cache
def checked(*backends):
    return check_all(backends)


def workload(name, rows=6):
    top_k = CASES[name].top_k
    case = replace(CASES[name], vocab=4001, top_k=top_k and min(top_k, 3000))
    return Workload(case, make_logits(case, rows, CPU))


def saved():
    return json.loads(Path("out.json").read_text())


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(timing, "_BUDGET_SECONDS", 0)


@pytest.fixture
def bench(bench, monkeypatch):
    """With one conformance check for all the tests."""
    monkeypatch.setattr(survey, "check_all", lambda backends: checked(*backends))
    return bench


@pytest.mark.parametrize("name", CASES)
def test_every_case_passes_its_checks(name, backend):
    [figure] = kernels.measure(workload(name), [open_backend(backend)], graphs=False)
    peerless = ("guard-off", "penalties", "history", "logprobs")
    assert len(figure.peers) == (not name.endswith(peerless))
    for each in (figure.strata, figure.read, *figure.peers):
        assert each.error is None and each.wall_us > 0 and each.device_us is None
    assert backend == "numpy" or figure.memory.steady_allocations == 0


@pytest.mark.parametrize("name", ["top-k", "top-p", "min-p", "no-filter", "top-k/tied"])
def test_the_torch_peer_of_gpus_passes_its_checks(name, monkeypatch):
    on_gpu = peers.peers_for(CASES[name], torch.device("xpu"))
    monkeypatch.setattr(kernels, "peers_for", lambda case, device: on_gpu)
    [figure] = kernels.measure(workload(name, 32), [open_backend("numpy")], graphs=False)
    assert [(peer.library, peer.error) for peer in figure.peers] == [("torch", None)]


@pytest.mark.parametrize("name", ["greedy", "top-k", "top-p", "min-p", "top-k/flat"])
def test_a_token_past_the_kept_set_is_wrong(name):
    work = workload(name, rows=1)
    case, values = work.case, work.logits(0)[0].double().numpy()
    order = np.argsort(-values)[: case.top_k if case.temperature else 1]
    weights = np.exp((values[order] - values.max()) / (case.temperature or 1))
    before = (weights.cumsum() - weights) / weights.sum()
    count = ((before < (case.top_p or math.inf)) & (weights >= (case.min_p or 0))).sum()
    ranked = np.argsort(-values).tolist()
    check_kept(work, [ranked[count - 1]])
    for token in (ranked[count + 3], -1, case.vocab):
        with pytest.raises(WrongResultError, match=f"token {token},"):
            check_kept(work, [token])


def test_penalties_differ_by_row_and_change_the_picks():
    plain, penalised = workload("top-k", 32), workload("top-k/penalties", 32)
    histories = np.hstack([penalised.context["prompt"], penalised.context["reply"]])
    assert np.unique(histories, axis=0).shape == (32, 4000)
    assert len(penalised.sampling.logit_bias) == 300
    assert plain.expected != penalised.expected


def test_verify_windows_accept_and_reject():
    work = workload("verify", rows=128)
    verdicts = work.run(Sampler("numpy"), 0)
    assert len(verdicts) == 32 and len({len(each.tokens) for each in verdicts}) > 1


def test_calls_on_one_input_draw_at_new_positions():
    work, sampler = workload("top-k", 32), Sampler("numpy")
    assert work.logits(0) is work.logits(4) and not work.logits(0).equal(work.logits(1))
    assert work.run(sampler, 0) != work.run(sampler, 4)


def test_a_variant_brings_its_base():
    assert [case.name for case in choose_cases(["top-p/flat"], False)] == ["top-p", "top-p/flat"]


def test_a_device_that_picks_another_token_is_not_timed(monkeypatch):
    wait = DevicePicker._wait
    monkeypatch.setattr(DevicePicker, "_wait", lambda self: wait(self) ^ np.int32([[1], [0], [0]]))
    work = workload("no-filter")
    bad, good = kernels.measure(work, [open_backend("opencl"), open_backend("numpy")], False)
    assert bad.strata.wall_us is None
    assert bad.strata.error.endswith(f"and NumPy gives {work.expected[0]}")
    assert good.strata.wall_us > 0


def test_an_allocation_in_a_steady_window_is_counted(monkeypatch):
    work, backend, upload = workload("greedy"), open_backend("opencl"), DevicePicker._upload
    before = measure_memory(backend, work)

    def wasteful(self, batch):
        self._device.allocate(1000)
        upload(self, batch)

    monkeypatch.setattr(DevicePicker, "_upload", wasteful)
    after = measure_memory(backend, work)
    assert (before.steady_allocations, after.steady_allocations) == (0, 2)
    assert after.scratch_bytes == before.scratch_bytes + 1000


def test_a_failing_peer_costs_only_its_own_figure(bench, monkeypatch):
    def missing():
        raise ImportError("no such\nlibrary")

    others = [
        peers.Peer("absent", "import", missing),
        peers.Peer("sloppy", "argmin", lambda: lambda logits, call: logits.argmin(-1)),
    ]
    monkeypatch.setattr(kernels, "peers_for", lambda *given: others + peers.peers_for(*given))
    status, out, _ = bench(*SMALL)
    absent, sloppy, good = saved()["runs"][0]["figures"][0]["peers"]
    assert status == 0 and good["wall_us"] > 0
    assert absent["error"] == "ImportError: no such library" and absent["error"] in out
    assert sloppy["wall_us"] is None and sloppy["error"].startswith("wrong result")


def test_a_wrong_result_of_strata_is_saved_and_fails_the_command(bench, monkeypatch):
    monkeypatch.setattr(Sampler, "sample", lambda *given: Picks([7], []))
    status, out, errors = bench(*SMALL)
    assert status == 1 and "numpy, greedy at 1 rows: wrong result" in errors and "failed" in out
    assert saved()["runs"][0]["figures"][0]["strata"]["wall_us"] is None


def test_a_model_decodes_and_the_result_compares(bench):
    status, out, errors = bench(*SMALL, "--model", seeded.folder(), "--slots", 3, "--label", "box")
    report = saved()
    assert status == 0 and "Tokens/s" in out and "1/2 cpu: greedy" in errors
    assert (report["format"], report["version"], report["label"]) == ("strata-bench", 1, "box")
    assert report["libraries"]["torch"] == torch.__version__
    assert [(each["streams"], each["prompt_tokens"]) for each in report["decoding"]] == [
        (1, 128),
        (3, 128),
    ]
    assert all(each["tokens_per_s"] > 0 for each in report["decoding"])
    assert bench("compare", "out.json")[:2] == (0, out)
    assert FIRST_ROUND_DIGEST in Path("strata-bench.html").read_text()


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_long_conversation_reuses_its_first_turn_and_is_plotted(bench, kind):
    depths = ("--depth", 300, "--depth", 70)
    status, out, _ = bench(*SMALL, "--model", seeded.folder(kind), *depths, "--label", "<box>")
    found = saved()["conversations"]
    assert status == 0 and "Later turn ms" in out
    assert [(each["depth"], each["reused_tokens"]) for each in found] == [(70, 101), (300, 331)]
    assert bench("compare", "out.json", "out.json")[0] == 0
    page = Path("strata-bench.html").read_text()
    assert "300 tokens</text>" in page and "1 stream</text>" in page and "<box>" not in page


def test_a_depth_that_does_not_fit_is_refused_and_a_usual_one_left_out(bench):
    model = ("--model", seeded.folder(), "--context", 256)
    status, _, errors = bench(*SMALL, *model, "--depth", 96)
    assert status == 2 and "--depth 96 and the 161 tokens that follow it" in errors
    assert bench(*SMALL, *model, "--depth", 95)[0] == 0
    assert bench(*SMALL, *model)[0] == 0 and saved()["conversations"] == []


def test_a_poisoned_reply_is_not_timed(bench, monkeypatch):
    monkeypatch.setenv("STRATA_NAN_INJECT", "5")
    status, _, errors = bench(*SMALL, "--model", seeded.folder())
    assert status == 1 and "cause nonfinite" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--case", "best"), "--case must be one of greedy,"),
        (("--rows", "0"), "--rows must be a whole number from 1 to 1024"),
        (("--backend", "metal"), "must be one of auto, numpy"),
        (("--device", "tpu"), "there is no device 'tpu'"),
        (("-o", "absent/out.json"), "cannot write absent/out.json"),
        (("-o", "."), "cannot write ."),
    ],
)
def test_bad_flags_are_refused_before_any_work(bench, arguments, message):
    status, out, errors = bench(*arguments)
    assert (status, out) == (2, "") and message in errors and errors.count("\n") == 1
    assert not list(Path().iterdir())


@pytest.mark.gpu
def test_a_gpu_is_timed_in_graphs(bench):
    cases = ("--case", "verify", "--case", "top-k/penalties")
    status, _, _ = bench("--backend", "cuda", *cases, "--rows", 4, "-o", "out.json")
    [run] = saved()["runs"]
    assert status == 0 and run["logits_on"] == "cuda:0" and run["driver"]
    for figure in run["figures"]:
        assert all(each["device_us"] for each in (figure["strata"], *figure["peers"]))
        assert figure["memory"]["steady_allocations"] == 0
        assert figure["memory"]["scratch_bytes"] < figure["logits_bytes"] / 2
