"""One stream of each architecture on a GPU, as a share of what its memory's bandwidth allows.

bfloat16, seeded weights at the published shapes, greedy, no drafts. Decoding follows a prompt of
128 tokens, and with `--long` also one of 32,768.
"""

import argparse

import torch

from benchmarks import captured
from strata.config import Config
from strata.models.pytorch.devices import Share
from strata.models.pytorch.fallback import Fallback
from strata.models.pytorch.placement import Placement, layout_for
from tests.support import seeded

SHAPES = ["qwen3-8b", "granite-8b", "gemma3-12b", "qwen3-30b-a3b", "glm-4.7-flash", "qwen3.5-27b"]
LONG, CONTEXT = 32_768, 33_280


def fallback_runner(shape):
    model = seeded.build(shape, dtype=torch.bfloat16, device="cuda")
    layout = layout_for([Share(model.device)], CONTEXT, Config())
    stages = [(model.device, range(model.config.num_hidden_layers))]
    return Fallback(model, Placement(stages, CONTEXT, CONTEXT, layout), slots=1)


def warm_engine(shape, *, fallback=False):
    if fallback:
        runner = fallback_runner(shape)
    else:
        runner = captured.seeded_runner(shape, context=CONTEXT, slots=2, pool=CONTEXT)
    engine = captured.engine_round(runner, captured.seeded_tokenizer(shape))
    captured.prefill_rate(engine), captured.strata_rate(engine)
    return engine


def report(shape, engine):
    rate = captured.typical(lambda: captured.strata_rate(engine))
    share = rate * captured.bytes_read(shape) / captured.read_bandwidth()
    prefill = captured.typical(lambda: captured.prefill_rate(engine))
    print(f"{shape:16}decode {rate:6.1f}, {share:.1%} of the limit; prefill {prefill:,.0f}")


def report_long(engine):
    prefill, rate = captured.long_rates(engine, LONG)
    print(f"{'  at 32k':16}decode {rate:6.1f}; prefill {prefill:,.0f}")
    print(f"  a stream beside a prefill of 16k: {captured.rate_beside(engine, 16_384):.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--fallback", action="store_true", help="through transformers' own cache")
    parser.add_argument("--long", action="store_true", help="at 32k tokens too")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name())
    for shape in arguments.shapes:
        engine = warm_engine(shape, fallback=arguments.fallback)
        report(shape, engine)
        if arguments.long:
            report_long(engine)
        engine.model.close()


if __name__ == "__main__":
    main()
