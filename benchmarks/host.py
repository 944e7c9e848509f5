"""What a window costs the host apart from model and kernels, whose places stand-ins take here.

python -m benchmarks.host
"""

import argparse
import inspect
from collections.abc import Sequence
from time import process_time
from typing import Any

from strata.config import DEFAULT_MODEL, Config
from strata.core.request import Request
from strata.engine.load import build_engine
from strata.kernels.window import Status, Verdict, Window
from strata.text import Tokenizer, load_tokenizer

PROMPT, REPLY = 100, 4000
CASES: dict[str, dict[str, Any]] = {
    "no drafts, guard off": {"spec": 1, "nan_guard": False},
    "no drafts, guard on": {"spec": 1},
    "no drafts, guard and breaker on": {"spec": 1, "loop_break": "on"},
    "no drafts, guard and strong breaker": {"spec": 1, "loop_break": "strong"},
    "suffix drafts": {},
    "suffix drafts, 32 slots": {"slots": 32},
}


class StandIn:
    """A model, a pass and a picker that take no time, and recite a text."""

    device, rewinds, stages, capturable, max_rows, context = "cpu", True, 1, False, 256, 2**14
    max_chunk, page_tokens, pages, page_bytes = 256, 64, 2**13, 1

    def __init__(self, text: list[int], vocab: int) -> None:
        self.text, self.vocab = text, vocab
        self.windows: Sequence[Window] = ()

    def begin(self, feeds: object) -> "StandIn":
        return self

    def load(self, windows: Sequence[Window]) -> None:
        self.windows = windows

    def collect(self) -> list[Verdict]:
        return [Verdict(self._picks(window), Status.OK) for window in self.windows]

    def _picks(self, window: Window) -> list[int]:
        end = window.position
        for draft in window.drafts:
            if draft != self.text[end]:
                break
            end += 1
        return self.text[window.position : end + 1]

    def finish(self, *arguments: object, capturable: bool = False) -> int:
        return 0

    def whole_passes(self, results: object) -> None:
        pass

    launch = commit = seek = fence = state_bytes = finish


def microseconds_a_pass(tokenizer: Tokenizer, text: list[int], keywords: dict[str, Any]) -> float:
    options = Config.resolve(**keywords)
    stand_in: Any = StandIn(text, tokenizer.size)
    engine = build_engine(options, stand_in, tokenizer)
    engine.picker, slots = stand_in, options.slots
    for key in range(slots):
        engine.submit(key, Request(tokens=text[:PROMPT], max_new=REPLY // min(slots, 8)))
    passes, start = 0, process_time()
    while engine.busy:
        engine.step()
        passes += 1
    return 1e6 * (process_time() - start) / passes


def main() -> None:
    tokenizer = load_tokenizer(DEFAULT_MODEL)
    text = tokenizer.encode(inspect.getsource(argparse))
    rounds = [
        [microseconds_a_pass(tokenizer, text, keywords) for keywords in CASES.values()]
        for _ in range(7)
    ]
    for name, times in zip(CASES, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {min(times):.1f} microseconds a pass")


if __name__ == "__main__":
    main()
