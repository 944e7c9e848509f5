"""What only a GPU shows: captured windows under the engine, and the waits of a window."""

import json

import pytest
import torch

from strata import LLM, Sampling
from strata.cli.app import main
from strata.config import Config
from strata.engine.load import load_engine
from tests.support import seeded
from tests.support.driver import Driver

pytestmark = pytest.mark.gpu

NARROW = Sampling(temperature=0, logit_bias={20: 60, 21: 40})
WAITS = ("cudaStreamSynchronize", "cudaEventSynchronize", "cudaDeviceSynchronize", "cudaMemcpy")
WAITS += ("cuStreamSynchronize", "cuEventSynchronize", "cuCtxSynchronize")


def reply(sampling=NARROW, device="cuda:0", **options):
    with LLM(seeded.folder("qwen3"), device=device, dtype="float32", **options) as llm:
        return llm.chat("Hello", sampling, max_tokens=120)


def test_strata_run_decodes_at_a_real_shape(capsys):
    folder = seeded.folder("qwen3-0.6b", dtype=torch.bfloat16, device="cuda")
    flags = ["--backend=cuda", "--max-tokens=200", "--temperature=0.7", "--top-k=20", "--json"]
    with pytest.raises(SystemExit) as ended:
        main(["run", "Hello", f"--model={folder}", "--context=1024", "--seed=1", *flags])
    printed = json.loads(capsys.readouterr().out)
    assert (ended.value.code, printed["backend"], len(printed["tokens"])) == (0, "cuda", 200)


def test_captured_uncaptured_and_cpu_runs_agree():
    sampling = Sampling(temperature=0.7, top_k=20, repetition_penalty=1.1, seed=1)
    expected = reply(sampling, device="cpu").tokens
    assert reply(sampling).tokens == reply(sampling, capture=False).tokens == expected


def test_a_ban_takes_effect_between_replays():
    broken = reply(loop_break="on", loop_break_min=60)
    assert broken.tokens[:62] == [20] * 61 + [21]
    assert broken.tokens == reply(device="cpu", loop_break="on", loop_break_min=60).tokens


def test_an_injected_fire_takes_effect_between_replays():
    cut = reply(nan_inject=[50], spec=1)
    assert (len(cut.tokens), cut.cause) == (49, "nonfinite")
    assert reply(nan_inject=[50], spec=1, nan_resume=True).tokens == [20] * 120


@pytest.mark.parametrize("spec", [4, 1], ids=["with drafts", "looking ahead"])
@pytest.mark.parametrize("capture", [True, False])
def test_a_window_has_one_host_wait(capture, spec):
    place = {"model": seeded.folder("qwen3"), "device": "cuda:0"}
    options = Config.resolve(capture=capture, spec=spec, **place)
    run, windows = Driver(load_engine(options)), 20
    result = run.submit([9] * 10, 250, sampling=NARROW)
    run.until(lambda: len(result.tokens) > 100)
    kinds = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=kinds) as idle:
        torch.zeros(1, device="cuda")
    with torch.profiler.profile(activities=kinds) as trace:
        for _ in range(windows):
            run.step()
    run.engine.close()
    waits = [sum(event.name in WAITS for event in each.events()) for each in (trace, idle)]
    assert waits[0] - waits[1] == windows  # the profiler itself waits when it stops
    # A wait for the whole stream would be one for the look-ahead too.
    on_events = [sum("EventSync" in event.name for event in t.events()) for t in (trace, idle)]
    assert on_events[0] - on_events[1] == windows
