"""What is measured. Saved results refer to cases by name, so a name never changes its meaning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from strata.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    title: str
    temperature: float = 0.7
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    window_rows: int = 1
    vocab: int = 151_936
    dtype: str = "float32"
    shape: Literal["peaked", "flat", "tied"] = "peaked"
    guard: bool = True
    biases: bool = False
    penalties: bool = False
    history: bool = False
    """Whether the penalties go by `History` objects, which gain a token before each call."""
    logprobs: int | None = None
    base: str | None = None
    """The main case that this one is set against."""

    def variant(self, suffix: str, words: str, **changes: Any) -> "Case":
        name, title = f"{self.name}/{suffix}", f"{self.title}, {words}"
        return replace(self, name=name, title=title, base=self.name, **changes)


GREEDY = Case(name="greedy", title="greedy", temperature=0)
TOP_K = Case(name="top-k", title="top-k 20 + top-p 0.95", top_k=20, top_p=0.95)
TOP_P = Case(name="top-p", title="top-p 0.95", top_p=0.95)
MIN_P = Case(name="min-p", title="min-p 0.05", min_p=0.05)
NO_FILTER = Case(name="no-filter", title="no filter", temperature=1)
VERIFY = replace(TOP_K, name="verify", title="verify, top-k 20 + top-p 0.95", window_rows=4)

MAIN = (GREEDY, TOP_K, VERIFY, TOP_P, MIN_P, NO_FILTER)
VARIANTS = (
    TOP_K.variant("guard-off", "guard off", guard=False),
    TOP_K.variant(
        "penalties", "300 biases and 4,000 tokens of history", biases=True, penalties=True
    ),
    TOP_K.variant("history", "a History of 4,000 tokens", penalties=True, history=True),
    TOP_K.variant("logprobs", "logprobs and their top 20", logprobs=20),
    replace(TOP_K.variant("k1000", "", top_k=1000), title="top-k 1000 + top-p 0.95"),
    replace(TOP_K.variant("k20000", "", top_k=20_000), title="top-k 20,000 + top-p 0.95"),
    replace(
        TOP_K.variant("k20000-flat", "", top_k=20_000, shape="flat"),
        title="top-k 20,000 + top-p 0.95, flat rows",
    ),
    TOP_K.variant("bfloat16", "bfloat16", dtype="bfloat16"),
    TOP_K.variant("vocab-32000", "vocabulary 32,000", vocab=32_000),
    TOP_K.variant("vocab-248320", "vocabulary 248,320", vocab=248_320),
    TOP_K.variant("flat", "flat rows", shape="flat"),
    TOP_K.variant("tied", "all logits equal", shape="tied"),
    TOP_P.variant("bfloat16", "bfloat16", dtype="bfloat16"),
    TOP_P.variant("flat", "flat rows", shape="flat"),
    MIN_P.variant("flat", "flat rows", shape="flat"),
)
CASES = {case.name: case for case in (*MAIN, *VARIANTS)}


def choose_cases(names: Sequence[str], full: bool) -> list[Case]:
    """The named cases with their bases, or else the main ones, or with `full` all."""
    if unknown := [name for name in names if name not in CASES]:
        raise InputError(f"--case must be one of {', '.join(CASES)}, not {unknown[0]!r:.40}")
    if not names:
        return list(CASES.values() if full else MAIN)
    wanted = {*names, *(CASES[name].base for name in names)}
    return [case for case in CASES.values() if case.name in wanted]
