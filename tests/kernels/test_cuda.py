"""What only a real GPU can show: logits read in place, streams, and recorded launches."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from strata import History, Sampler, Sampling, Status

pytestmark = pytest.mark.gpu

VOCAB = 151_936
SAMPLING = Sampling(seed=1, temperature=0.7, top_k=20, top_p=0.95, repetition_penalty=1.2)
GREEDY = Sampling(temperature=0)
reference = Sampler("numpy")


@pytest.fixture
def logits():
    return 2 * torch.randn(4, VOCAB, generator=torch.Generator().manual_seed(0)).cuda()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("part", [np.s_[:, :], np.s_[:, 1:], np.s_[::2, 3:50_260], np.s_[:, ::3]])
def test_device_logits_are_read_in_place(logits, dtype, part, caplog):
    view = logits.to(dtype)[part]
    before = view.clone()
    assert Sampler().sample(view, SAMPLING) == reference.sample(view.cpu(), SAMPLING)
    assert torch.equal(view, before)
    assert not caplog.records


def test_cupy_arrays_and_device_masks_and_probabilities(logits):
    import cupy

    mask = torch.randint(-(2**31), 2**31, (4, VOCAB // 32), dtype=torch.int32, device="cuda")
    q, drafts = (logits[:3] * 1.3).softmax(-1), logits[:3].argmax(-1)
    found = Sampler().verify(
        cupy.from_dlpack(logits), drafts, SAMPLING, mask=mask, draft_probabilities=q
    )
    wanted = reference.verify(
        cupy.from_dlpack(logits), drafts, SAMPLING, mask=mask, draft_probabilities=q
    )
    assert found == wanted


def test_a_scan_that_starts_early_counts_the_newest_tokens(logits):
    sampler, sampling = Sampler(), Sampling(temperature=0, presence_penalty=100)
    histories, picks = [History() for _ in logits], []
    for _ in range(5):
        picks.append(sampler.sample(logits, sampling, history=histories).tokens)
        for history, token in zip(histories, picks[-1], strict=True):
            history.append(token)
    assert picks == logits.topk(5).indices.T.tolist()


def test_rows_that_lie_over_two_billion_elements_apart():
    logits = torch.zeros(2**31 + 264, dtype=torch.float16, device="cuda")
    logits = logits.as_strided((2, 256), (2**31 + 8, 1))
    logits[0, 1] = logits[1, 3] = 1
    assert Sampler().sample(logits, GREEDY).tokens == [1, 3]


def test_more_rows_than_a_grid_is_high():
    logits = torch.randn(70_000, 8, device="cuda")
    assert Sampler().sample(logits, GREEDY).tokens == logits.argmax(-1).tolist()


def test_the_kernels_wait_for_the_stream_that_writes_the_logits(logits):
    sampler = Sampler()
    sampler.sample(logits, GREEDY)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        logits[:, 77] = 100
        assert sampler.sample(logits, GREEDY).tokens == [77] * 4


def test_a_launch_from_a_thread_that_has_not_used_the_gpu(logits):
    plan = Sampler().plan(logits)
    plan.load(GREEDY, 0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(plan.launch).result()
    assert plan.picks().tokens == logits.argmax(-1).tolist()


def test_a_recorded_launch_follows_new_values(logits):
    plan, graph = Sampler().plan(logits), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan.launch()
    best = logits.argmax(-1).tolist()
    history, allowed = History(best), torch.zeros(4, VOCAB // 32, dtype=torch.int32)
    counting = replace(SAMPLING, frequency_penalty=2, logit_bias={5: 8})
    for sampling, position, context in [
        (GREEDY, 0, {}),
        (GREEDY, 0, {"ban": best[0]}),
        (SAMPLING, 5, {"reply": best}),
        (SAMPLING, 6, {"prompt": range(0, VOCAB, 2)}),  # outgrows the buffer of the notes
        (counting, 7, {"history": history}),  # and that of the tables
        (counting, 7, {"history": history, "logprobs": 20}),
        (SAMPLING, 8, {"mask": allowed + 0b0110}),
        (SAMPLING, 8, {"mask": allowed.cuda() + 0b1001}),
    ]:
        history.append(best[0])
        plan.load(sampling, position, drafts=[best[:3]], **context)
        graph.replay()
        wanted = reference.verify(logits.cpu(), best[:3], sampling, position, **context)
        assert plan.verdicts() == [wanted]
        accepted = torch.from_dlpack(plan.accepted)[0].item()
        assert torch.from_dlpack(plan.tokens)[: accepted + 1].tolist() == wanted.tokens

    logits[3, -1] = torch.nan
    graph.replay()
    assert plan.verdicts()[0].status is Status.NONFINITE
