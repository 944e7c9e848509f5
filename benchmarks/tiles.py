"""Sweeps the fused operators' tiles on this GPU: `python -m benchmarks.tiles GROUP...`.

Each line gives a case's tile in use and the fastest ones, in microseconds. A tile that changes a
bit of the result is marked with `!`. Many processes compile the kernels, and one times them.
"""

import argparse
import multiprocessing
import os
from contextlib import ExitStack
from copy import deepcopy
from functools import cache, partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import torch

from strata.models.protocol import Feed
from strata.models.pytorch.batch import Batch, Columns, Mark, Span, segments_of, tabulate
from strata.models.pytorch.linear import Linear
from strata.models.pytorch.norm import Norm
from strata.models.pytorch.ops import fused
from strata.models.pytorch.ops.fused import attention, experts, matmul, recurrent
from strata.models.pytorch.platform import Target
from strata.models.pytorch.quant import samples
from strata.models.pytorch.site import Site
from strata.models.pytorch.state.attention import AttentionShape
from strata.models.pytorch.state.kv import KvLayout
from strata.models.pytorch.state.recurrent import Recurrence

MATRICES = [
    *[(6144, 4096, None), (4096, 4096, None), (24576, 4096, "silu"), (4096, 12288, None)],
    *[(16480, 5120, None), (5120, 6144, None), (34816, 5120, "silu"), (5120, 17408, None)],
    *[(5120, 2048, None), (2048, 4096, None), (128, 2048, None), (151936, 4096, None)],
]
HEADS = [(32, 8, 128), (32, 4, 128), (24, 4, 256)]
HOPPER = Target("cuda", 90, 232_448)
_UNCACHED_BYTES = 300 * 2**20


def noise(*shape):
    generator = torch.Generator("cuda").manual_seed(0)
    return torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16)


def batch_of(streams, tokens, depth):
    spans = [Span(Feed(n, [0] * tokens, 1), Mark(depth, 0), n + 1) for n in range(streams)]
    table = tabulate(spans, streams * tokens).cuda()
    return Batch(spans, Columns(*table[:, : streams * tokens]), segments_of(spans, None), None)


def tile(module, *fields):
    names = [name for name in vars(module) if name.endswith("tile_for")]
    return {(module, name): lambda *_, **__: module.Tile(*fields) for name in names}


def weights_of(kind, *shape):
    if kind:
        return samples.seeded(kind, shape, torch.bfloat16, "cuda")
    return noise(*shape) * 0.02


def dense(count, lines, inputs, gate, kind=None):
    """Each follows a norm, as in a model, and has weights that no cache holds."""
    weights = weights_of(kind, lines, inputs)
    copies = min(max(_UNCACHED_BYTES // weights.nbytes, 2), 16) if count <= 256 else 2
    layers = [Linear(deepcopy(weights)) for _ in range(copies)]
    rows, norm = noise(count, inputs), Norm(None, 1e-6)

    def step(layer):
        return fused.project(fused.add_norm(rows, None, norm)[1], layer, gate)

    return [partial(step, layer) for layer in layers]


def mixture(count, kind=None):
    def layer():
        matrices = [weights_of(kind, 128, 1536, 2048), weights_of(kind, 128, 2048, 768)]
        return SimpleNamespace(matrices=matrices, biases=[None, None], gate="silu")

    weights, chosen = noise(count, 128).topk(8)
    rows = noise(count, 2048)
    return [partial(fused.mix_experts, rows, chosen, weights, layer(), None) for _ in range(3)]


def attending(streams, tokens, depth, heads, kv_heads, size):
    context = 40_960
    layout = KvLayout(page_tokens=64, max_chunk=4096, open_passes=1, longest=context)
    site = Site(torch.device("cuda"), torch.bfloat16, streams, context, 1, layout, fused)
    shape = AttentionShape(heads, kv_heads, size, size, size**-0.5, None, None, None)
    layers = [site.attention(str(number), shape) for number in range(4)]
    (store,), pages = site.stores.values(), layout.pages_for(depth + tokens)
    store.allocate(streams * pages)
    store.tables[:, :pages] = torch.arange(streams * pages).view(streams, pages)
    for layer in layers:
        layer.kv.data.copy_(noise(*layer.kv.data.shape))
    parts = noise(streams * tokens, heads + 2 * kv_heads, size).split([heads, *[kv_heads] * 2], 1)
    batch = batch_of(streams, tokens, depth)
    return [partial(fused.attend, *parts, None, layer, batch) for layer in layers]


def recurring(tokens):
    rates = {"decay": -noise(48).float().abs(), "decay_bias": noise(48).float()}
    sizes = {"key_heads": 16, "heads": 48, "key_size": 128, "value_size": 128}
    layer = Recurrence(taps=noise(10240, 4), bias=None, versions=2, **rates, **sizes)
    return [partial(fused.recur, noise(tokens, 16480), layer, batch_of(1, tokens, 0))] * 4


def matmul_tiles(rows, halves):
    if rows == 16:
        sizes = [(16, 512, 2), (32, 256, 2), (32, 512, 4), (64, 128, 4), (64, 256, 4), (16, 256, 1)]
        found = [(16, *size, stages) for size, stages in product(sizes, (3, 5))]
        found += [(16, 128 // halves, 128, 4, 4), (16, 64, 128, 4, 8), (16, 32, 256, 4, 8)]
    elif rows == 64:
        sizes = product((32, 64, 128), (128,), (4,), (4, 6))
        found = [(64, wide // halves, *rest, False) for wide, *rest in sizes]
    else:
        sizes = [(128, 256, 8, 3), (128, 256, 8, 4), (256, 128, 8, 4), (128, 128, 4, 3)]
        sizes += [(128, 128, 8, 5), (128, 64, 4, 6), (64, 128, 4, 4)]
        found = [
            (height, wide // halves, 64, *rest, False, described)
            for (height, wide, *rest), described in product(sizes, (False, True))
        ]
    return {str(each): tile(matmul, *each) for each in found}


def matmul_cases():
    for count, (lines, inputs, gate) in product((1, 64, 256, 4096), MATRICES):
        if lines < 100_000 or count <= 64:
            tiles = matmul_tiles(matmul.rows_for(HOPPER, count, False), 1 + bool(gate))
            yield (dense, count, lines, inputs, gate), tiles


def packed_tiles(count, halves):
    """Sizes are of lines, which a gate shares between its halves."""
    if count <= 8:
        found = [(8, 64, 256, 4, 3), (8, 32, 512, 2, 3), (8, 32, 512, 4, 3, False)]
    elif count <= 32:
        found = [(32, 64, 256, 4, 3), (32, 128, 256, 8, 3), (32, 64, 512, 4, 3)]
    else:
        sizes = [(256, 128, 8, 3), (128, 128, 8, 3), (128, 64, 4, 2), (128, 64, 4, 3)]
        sizes += [(128, 128, 4, 2), (128, 256, 8, 3)]
        found = [(rows, lines, 128, *rest, True, count > 640) for rows, lines, *rest in sizes]
    return [(rows, lines // halves, *rest) for rows, lines, *rest in found]


def packed_cases():
    for count, (lines, inputs, gate) in product((1, 32, 512, 4096), MATRICES[:4] + MATRICES[-1:]):
        if lines < 100_000 or count <= 32:
            tiles = {str(each): tile(matmul, *each) for each in packed_tiles(count, 1 + bool(gate))}
            yield (dense, count, lines, inputs, gate, "Q4_K" if lines < 100_000 else "Q6_K"), tiles
    for count in 1, 4, 32, 512, 4096:
        sizes = [(8, 64, 256, 4, 3), (8, 32, 256, 2, 3), (8, 32, 256, 4, 4, False)]
        if count > 32:
            sizes = [(32, 64, 128, 4, 3), (64, 64, 128, 4, 3), (128, 64, 128, 4, 2)]
            sizes += [(128, 64, 128, 8, 3)]
        yield (mixture, count, "Q4_K"), experts_tiles(sizes)


def experts_tiles(sizes):
    return {
        str(each): tile(matmul, *each) | {(experts, "rows_for"): lambda *_, n=each[0]: n}
        for each in sizes
    }


def experts_cases():
    for count in 1, 4, 32, 512, 4096:
        sizes = [(16, 32, 256, 2, 3), (16, 64, 128, 4, 4), (16, 16, 256, 1, 4)]
        sizes += [(16, 32, 256, 4, 4), (16, 64, 256, 4, 3), (16, 32, 128, 2, 4)]
        if count > 32:
            sizes = [(64, 64, 64, 4, 4), (64, 128, 64, 4, 4), (128, 64, 64, 4, 3)]
            sizes += [(128, 128, 64, 8, 4), (128, 128, 64, 8, 3), (64, 128, 64, 4, 3)]
            sizes = [(*each, False) for each in sizes]
        yield (mixture, count), experts_tiles(sizes)


def attention_cases():
    for shape, work in product(HEADS, [(1, 1, 200), (1, 1, 32_768), (32, 1, 1000)]):
        sizes = [*product((16, 64), (64, 32), (4,), (2, 3, 4)), (16, 64, 2, 3), (16, 32, 1, 4)]
        yield (attending, *work, *shape), {str(each): tile(attention, *each) for each in sizes}
    for shape, work in product(HEADS, [(1, 4096, 0), (1, 4096, 16_384), (1, 128, 20_000)]):
        sizes = [(rows, *rest) for rows, *rest in product((64, 128), (64, 32), (2, 3))]
        tiles = {str(s): tile(attention, s[0], s[1], s[0] // 16, s[2]) for s in sizes}
        yield (attending, *work, *shape), tiles


def recur_cases():
    names = "_VALUE_BLOCK", "_SCAN_WARPS", "_SCAN_STAGES"
    for tokens in 1, 4, 4096:
        sizes = [*product((8, 16), (1,), (1, 3, 6)), (16, 2, 4)]
        patches = ({(recurrent, n): v for n, v in zip(names, s, strict=True)} for s in sizes)
        yield (recurring, tokens), dict(zip(map(str, sizes), patches, strict=True))


# Each case is what builds its steps, with the arguments; and its variants, as patches.
GROUPS = {
    "matmul": matmul_cases,
    "experts": experts_cases,
    "packed": packed_cases,
    "attention": attention_cases,
    "recur": recur_cases,
}


@cache
def all_cases(groups):
    return [(case, {"in use": {}} | tiles) for group in groups for case, tiles in GROUPS[group]()]


def tried(steps, patches, measure):
    """The first step's result and the time of one step, or nothing if the tile does not fit."""
    from triton.runtime.errors import OutOfResources

    with ExitStack() as undo:
        for (module, name), value in patches.items():
            undo.enter_context(patch.object(module, name, value))
        try:
            return steps[0](), measure(steps)
        except OutOfResources:
            return None


def microseconds(steps):
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for step in steps * 2:
            step()
        graph.capture_end()
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
    return 1000 * events[0].elapsed_time(events[-1]) / (10 * len(steps))


def compile_share(groups, worker, workers):
    for (build, *arguments), tiles in all_cases(groups):
        # A tile goes to the same worker in cases that are alike, and so is compiled once.
        if share := [*tiles.values()][(worker + arguments[0]) % workers :: workers]:
            steps = build(*arguments)
            for patches in share:
                tried(steps, patches, len)
            del steps
            torch.cuda.empty_cache()


def time_cases(groups):
    for (build, *shape), tiles in all_cases(groups):
        steps = build(*shape)
        found = {name: tried(steps, patches, microseconds) for name, patches in tiles.items()}
        expected, usual = found.pop("in use")
        ranked = sorted((each[1], name, each[0]) for name, each in found.items() if each)
        best = [f"{name}{'' if r.equal(expected) else '!'} {time:.1f}" for time, name, r in ranked]
        print(f"{build.__name__}{tuple(shape)}: {usual:.1f}; {'; '.join(best)}", flush=True)
        del steps, found, ranked
        torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", choices=GROUPS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    groups, jobs = tuple(arguments.groups), arguments.jobs
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        pool.starmap(compile_share, [(groups, worker, jobs) for worker in range(jobs)])
    time_cases(groups)


if __name__ == "__main__":
    main()
