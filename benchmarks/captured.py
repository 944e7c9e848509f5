"""Decoding on a GPU, against transformers' compiled static-cache `generate`.

bfloat16, seeded weights at a real model's shape, a 128-token prompt, greedy, no drafts. Every
contestant prepares in a process of its own, all at once; then they are timed one after another.
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import torch
import transformers

from strata.config import MAX_WINDOW_ROWS, Config
from strata.core.request import Failed, Request, Token
from strata.engine.load import build_engine
from strata.models.pytorch.assembly import Plan, assemble
from strata.models.pytorch.devices import Share
from strata.models.pytorch.parity import verified_fusions
from strata.models.pytorch.placement import Placement, layout_for
from strata.models.pytorch.survey import Survey
from strata.text import load_tokenizer
from tests.support import seeded

PROMPT, LONG_PROMPT, REPLY, SLOTS = 128, 16_000, 128, 32


def seeded_runner(shape, *, context, slots=1, stages=1, pool=None):
    model = seeded.build(shape, dtype=torch.bfloat16, device="cuda")
    each = model.config.num_hidden_layers // stages
    layers = [(model.device, range(n * each, (n + 1) * each)) for n in range(stages)]
    options = Config(slots=slots)
    layout = layout_for([Share(model.device)] * stages, context, options)
    plan = Plan(Survey(outline(shape)), verified_fusions(model.config, [each] * stages))
    placement = Placement(layers, context, pool or slots * context, layout)
    return assemble(model, plan, placement, options)


def outline(shape):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            seeded.config_of(shape), dtype=torch.bfloat16
        ).eval()


def bytes_read(shape):
    """For one token: of an embedding that is not also the head a row, and the experts it chose."""
    model = outline(shape)
    sizes = {name: weight.nbytes for name, weight in model.named_parameters()}
    experts = {
        name: len(weight) for name, weight in model.named_parameters() if ".experts." in name
    }
    for name, count in experts.items():
        sizes[name] *= model.config.num_experts_per_tok / count
    unread = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    return sum(sizes.values()) - unread


def seeded_tokenizer(shape):
    with tempfile.TemporaryDirectory() as folder:
        seeded.write_tokenizer(seeded.config_of(shape).vocab_size, folder)
        return load_tokenizer(folder)


def engine_round(model, tokenizer, disk=None, **keywords):
    plain = {"spec": 1, "repeat_stop_tokens": 0, "conversation_cache_mib": 0, "backend": "cuda"}
    options = Config.resolve(slots=model.max_rows // MAX_WINDOW_ROWS, **plain | keywords)
    for slot in range(options.slots):
        model.wipe(slot)  # of what another engine left
    return build_engine(options, model, tokenizer, disk=disk)


def prompt(length):
    return random.choices(range(1000, 100_000), k=length)


def strata_rate(engine, *, streams=1, length=PROMPT, **request):
    """Tokens a second in all, while every stream is decoding."""
    engine.scheduler.cache.drop_all()  # engines share a model here, and so its pages
    for key in range(streams):
        asked = Request(tokens=prompt(length), max_new=REPLY, ignore_eos=True, **request)
        engine.submit(key, asked)
    moments = []
    while engine.busy:
        events = [event for _, event in engine.step()]
        assert not any(isinstance(event, Failed) for event in events), events
        if sum(isinstance(event, Token) for event in events) == streams:
            moments.append(time.perf_counter())
    return streams * (len(moments) - 1) / (moments[-1] - moments[0])


def prefill_rate(engine, length=4096):
    engine.submit(0, Request(tokens=prompt(length), max_new=1))
    start = time.perf_counter()
    while engine.busy:
        engine.step()
    return length / (time.perf_counter() - start)


def long_rates(engine, length, **request):
    """Of a prefill, and of the decoding that follows it."""
    engine.submit(0, Request(tokens=prompt(length), max_new=REPLY, ignore_eos=True, **request))
    start, moments = time.perf_counter(), []
    while engine.busy:
        moments += [time.perf_counter() for _, event in engine.step() if isinstance(event, Token)]
    return length / (moments[0] - start), (len(moments) - 1) / (moments[-1] - moments[0])


def rate_beside(engine, length):
    """Of a running stream, while another request's prompt is read."""
    engine.submit(0, Request(tokens=prompt(PROMPT), max_new=2000, ignore_eos=True))
    for _ in range(5):
        engine.step()
    engine.submit(1, Request(tokens=prompt(length), max_new=1))
    start, keys = time.perf_counter(), []
    while 1 not in keys:
        keys += [key for key, event in engine.step() if isinstance(event, Token)]
    seconds = time.perf_counter() - start
    engine.cancel(0)
    while engine.busy:
        engine.step()
    return keys.count(0) / seconds


def extra(engine, baseline, pairs=9):
    """What a window costs more, as a share. Replies take turns, since clocks drift by more."""
    ratios = []
    for _ in range(pairs):
        rates = {each: strata_rate(each) for each in random.sample([engine, baseline], 2)}
        ratios.append(rates[baseline] / rates[engine])
    return statistics.median(ratios) - 1


def typical(measure, runs=3):
    return statistics.median(measure() for _ in range(runs))


def read_bandwidth():
    block = torch.randn(2**29, device="cuda")

    def once():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            block.sum()
        torch.cuda.synchronize()
        return 10 * block.nbytes / (time.perf_counter() - start)

    return typical(once)


def strata(shape, ready, turn):
    tokenizer = seeded_tokenizer(shape)
    start = time.perf_counter()
    model = seeded_runner(shape, context=LONG_PROMPT + 2 * REPLY)
    one = engine_round(model, tokenizer)
    strata_rate(one)
    figures = {"seconds to load and give a first reply": time.perf_counter() - start}
    many = engine_round(seeded_runner(shape, context=PROMPT + 2 * REPLY, slots=SLOTS), tokenizer)
    bare = engine_round(model, tokenizer, nan_guard=False)
    guarded = engine_round(model, tokenizer, loop_break="on")
    in_turn = engine_round(model, tokenizer)
    in_turn.runs_ahead = False
    strata_rate(many, streams=SLOTS), strata_rate(bare), strata_rate(guarded), strata_rate(in_turn)
    ready.wait()
    with turn:
        rate = figures["Strata, tokens a second"] = typical(lambda: strata_rate(one))
        figures["share of the bandwidth limit"] = rate * bytes_read(shape) / read_bandwidth()
        total = typical(lambda: strata_rate(many, streams=SLOTS))
        figures[f"{SLOTS} slots, times one slot"] = total / rate
        figures["long context, times short"] = strata_rate(one, length=LONG_PROMPT) / rate
        figures["guard and breaker, % of decode time"] = 100 * extra(guarded, bare)
        figures["without looking ahead, % more decode time"] = 100 * extra(in_turn, one)
    return figures


def peer(shape, ready, turn):
    model = seeded.build(shape, dtype=torch.bfloat16, device="cuda")
    ids = torch.tensor([prompt(PROMPT)], device="cuda")
    model.generation_config.eos_token_id = None

    def rate():
        """From the median step, so that no cost of starting a call counts against it."""
        moments = []

        def note(ids, scores):
            moments.append(time.perf_counter())
            return scores

        settings = {"do_sample": False, "cache_implementation": "static"}
        model.generate(ids, max_new_tokens=REPLY, logits_processor=[note], **settings)
        return 1 / statistics.median(later - earlier for earlier, later in pairwise(moments))

    start = time.perf_counter()
    rate()
    figures = {"seconds for `generate` to give a first reply": time.perf_counter() - start}
    ready.wait()
    with turn:
        return figures | {"compiled `generate`, tokens a second": typical(rate)}


def contest(contestant, shape, ready, turn):
    try:
        return contestant(shape, ready, turn)
    except BaseException:
        ready.abort()  # or the others would wait for ever
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["qwen3-0.6b", "qwen3-8b"])
    parser.add_argument("--no-peer", action="store_true", help="skip its minutes of compiling")
    arguments = parser.parse_args()
    contestants = [strata] if arguments.no_peer else [strata, peer]
    jobs = [(contestant, shape) for shape in arguments.shapes for contestant in contestants]
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(jobs), spawn) as pool:
        ready, turn = manager.Barrier(len(jobs)), manager.Lock()
        futures = {job: pool.submit(contest, *job, ready, turn) for job in jobs}
        for shape in arguments.shapes:
            found = [futures[contestant, shape].result() for contestant in contestants]
            report(shape, {name: value for part in found for name, value in part.items()})


def report(shape, figures):
    if theirs := figures.get("compiled `generate`, tokens a second"):
        figures["Strata, times compiled `generate`"] = figures["Strata, tokens a second"] / theirs
    print(f"{shape} on {torch.cuda.get_device_name()}")
    for name, value in figures.items():
        print(f"  {name:48}{value:10.2f}", flush=True)


if __name__ == "__main__":
    main()
