"""Strata against llama.cpp's best setting, on one GGUF file and one GPU, in tokens a second.

    python -m benchmarks.llama FILE.gguf [--runner llama.cpp] [--cpu-moe]

`llama-bench` and `llama-batched-bench` must be on the path. They only run the model, while Strata
runs its whole engine and samples. `benchmarks.seeded_file` writes files at published shapes.
"""

import argparse
import json
import subprocess
from contextlib import closing
from pathlib import Path

import torch

from benchmarks import captured
from strata import Sampling
from strata.config import Config
from strata.engine.load import load_engine

SHORT, LONG, STREAMS = 4096, 32_768, (4, 32)
SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.8, seed=1)


def _lines(*command):
    output = subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def peer_rates(file, *, streams=STREAMS, is_long=True, cpu_moe=False):
    common = "-m", file, "-ngl", 99, "-b", SHORT, *(["-ncmoe", 99] if cpu_moe else [])

    def bench(*options):
        return _lines("llama-bench", *common, "-fa", 1, "-o", "jsonl", *options)

    sizes = "4096" if cpu_moe else "512,2048,4096"  # experts in RAM are sent for each micro-batch
    runs = bench("-p", SHORT, "-n", captured.REPLY, "-ub", sizes, "-r", 2)
    best = max((run for run in runs if run["n_prompt"]), key=lambda run: run["avg_ts"])
    rates = {"prefill 4k": best["avg_ts"]}
    rates["decode"] = max(run["avg_ts"] for run in runs if run["n_gen"])
    batch = "-ub", best["n_ubatch"]
    if is_long:
        rates["prefill 32k"] = bench("-p", LONG, "-n", 0, *batch, "-r", 1)[0]["avg_ts"]
        deep = bench("-p", 0, "-n", captured.REPLY, "-d", LONG, *batch, "-r", 2)
        rates["decode at 32k"] = max(deep[0]["samples_ts"])
    if streams:
        lengths = "-npp", captured.PROMPT, "-ntg", captured.REPLY, "-c", 512 * max(streams)
        counts = "-npl", ",".join(map(str, streams))
        runs = _lines(
            "llama-batched-bench",
            *common,
            "-fa",
            "on",
            *lengths,
            *counts,
            "--output-format",
            "jsonl",
        )
        rates |= {f"{run['pl']} streams": run["speed_tg"] for run in runs}
    return rates


def engine_for(file, *, streams=STREAMS, is_long=True, **options):
    plain = {"spec": 1, "conversation_cache_mib": 0, "repeat_stop_tokens": 0, "progress": False}
    context = (LONG if is_long else SHORT) + 512
    slots = max(streams, default=1)
    pool = {} if options.get("runner") == "llama.cpp" else {"kv_cache_mib": 6000}
    return load_engine(
        Config.resolve(model=file, context=context, slots=slots, **plain | pool | options)
    )


def own_rates(engine, *, streams=STREAMS, is_long=True):
    def decoding(count):
        return captured.typical(
            lambda: captured.strata_rate(engine, streams=count, sampling=SAMPLING)
        )

    rates = {"prefill 4k": captured.typical(lambda: captured.prefill_rate(engine, SHORT))}
    rates["decode"] = decoding(1)
    if is_long:
        both = captured.long_rates(engine, LONG, sampling=SAMPLING)
        rates["prefill 32k"], rates["decode at 32k"] = both
    return rates | {f"{count} streams": decoding(count) for count in streams}


def report(theirs, ours):
    print(f"{'':16}{'llama.cpp':>10}{'Strata':>10}{'ratio':>7}")
    for name, rate in ours.items():
        print(f"{name:16}{theirs[name]:10,.0f}{rate:10,.0f}{rate / theirs[name]:7.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file")
    parser.add_argument("--runner", default="pytorch", choices=["pytorch", "llama.cpp"])
    parser.add_argument("--cpu-moe", action="store_const", const="all")
    parser.add_argument("--streams", type=int, nargs="*", default=STREAMS)
    parser.add_argument("--short", action="store_true", help="leave out 32k tokens")
    given = parser.parse_args()
    work = {"streams": given.streams, "is_long": not given.short}
    theirs = peer_rates(given.file, cpu_moe=bool(given.cpu_moe), **work)
    with closing(
        engine_for(given.file, runner=given.runner, cpu_moe=given.cpu_moe, **work)
    ) as engine:
        share = engine.model.weight_bytes / Path(given.file).stat().st_size
        print(f"{torch.cuda.get_device_name()}; the weights take {share:.3f} times the file's size")
        report(theirs, own_rates(engine, **work))
        free, total = torch.cuda.mem_get_info()
        print(f"{(total - free) / 2**30:.1f} GiB of the card are in use")


if __name__ == "__main__":
    main()
