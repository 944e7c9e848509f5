"""Serves a long conversation on a large GPU, with the process held to a smaller card's memory.

python -m benchmarks.held FILE.gguf --gib 24 --tokens 65536

The options are `strata serve`'s defaults. The driver is made to report the smaller card, and
PyTorch's allocator refuses to go past it.
"""

import argparse

import torch

from benchmarks import captured
from strata.config import SERVER_SLOTS, Config
from strata.engine.load import load_engine
from tests.support.driver import Driver

_DRIVER_BYTES = 2**30  # for the context, the kernels and the sampler, which PyTorch does not count
_SERVING = {
    "slots": SERVER_SLOTS,
    "spare_slots": SERVER_SLOTS - 1,
    "memory_share": 1.0,
    "progress": False,
    "runner": "pytorch",
}


def hold_to(size):
    room = size - _DRIVER_BYTES
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    torch.cuda.mem_get_info = lambda *_: (room - torch.cuda.memory_reserved(), size)


def converse(file, gib, tokens):
    hold_to(gib * 2**30)
    driver = Driver(load_engine(Config.resolve(model=file, **_SERVING)))
    history = captured.prompt(tokens)
    for _ in range(2):
        result = driver.run(history, 64, ignore_eos=True)
        print(f"{len(history)} tokens, {result.reused} reused; a reply of {len(result.tokens)}")
        history = history + result.tokens + captured.prompt(100)
    peak = torch.cuda.max_memory_reserved() / 2**30
    print(f"a context of {driver.model.context} in {gib} GiB; PyTorch held at most {peak:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file")
    parser.add_argument("--gib", type=int, required=True)
    parser.add_argument("--tokens", type=int, required=True)
    arguments = parser.parse_args()
    converse(arguments.file, arguments.gib, arguments.tokens)


if __name__ == "__main__":
    main()
