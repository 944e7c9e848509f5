"""At load, holds each fused operator against its plain twin, and a graph against a plain launch.

Nothing here knows an operator's arguments. A few passes go through the model, and the first call
of each kind in each is recorded. Then both twins answer those calls, in order, so that state which
one call stores is read by the next.
"""

import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from strata.config import MAX_WINDOW_ROWS
from strata.errors import ModelError, StrataError
from strata.kernels.hardware import gist
from strata.models.protocol import Feed
from strata.models.pytorch import checkpoint
from strata.models.pytorch.batch import Batch
from strata.models.pytorch.memory import room_for
from strata.models.pytorch.mtp_weights import UnfitHead
from strata.models.pytorch.ops import plain
from strata.models.pytorch.runner import Runner
from strata.models.pytorch.site import Operators, Site
from strata.models.pytorch.stage import Stage

_log = logging.getLogger(__name__)

OPERATORS = tuple(name for name in vars(Operators) if not name.startswith("_"))
CHUNK = 300  # tokens: enough for a chunk's tiles, and a multiple of none
_SHORT_CHUNK = 40  # the matmul has a tile between a window's and a chunk's
# Of the worst row, relative to its length. Rounding gives a tenth of this, and a fault about 1.
TOLERANCES = {torch.float32: 0.002, torch.float16: 0.03, torch.bfloat16: 0.15}

_REPORT = "please report it, with the output of `strata devices` and `strata check`"
Calls = dict[str, list[tuple[Any, ...]]]


class Finding(NamedTuple):
    """How an operator, or `graph`, did on a device."""

    name: str
    error: float | None = None
    fault: str | None = None
    """Why it is not used, and how to mend that."""


def fuse(runner: Runner, stage: Stage, *, capture: bool, chunk: int = CHUNK) -> list[Finding]:
    """Give a stage the fused operators that pass, and graphs if they do. Warn of the rest."""
    quietly = checkpoint.reporting(progress=False)  # transformers warns that plain is slow
    try:
        with (
            room_for("a forward pass"),
            quietly,
            torch.inference_mode(),
            _uncaptured(runner, stage),
        ):
            findings = _hold_operators(stage, record(runner, stage, chunk))
            passed = {each.name: _fused(each.name) for each in findings if not each.fault}
            stage.site.operators = _operators(lambda name: passed.get(name, getattr(plain, name)))
            stage.fused = list(passed)
            capturable = all(each.name in plain.CAPTURABLE for each in findings if each.fault)
            _warn(stage, findings, uncaptured=capture and not capturable)
            if capture and capturable and stage.stream.has_graphs:
                findings.append(_hold_graph(runner, stage))
    except StrataError:
        raise
    except RuntimeError as error:  # of a plain operator, or of a device that a kernel has broken
        raise ModelError(
            f"the model cannot run on {stage.site.device} ({gist(error)}): {_REPORT}"
        ) from error
    return findings


def hold_mtp(runner: Runner, chunk: int = CHUNK) -> None:
    """Give the MTP head its stage's operators and graphs, or raise why it cannot have them.

    Each pass runs the head, so a fault of its own would otherwise slow or stop the model.
    """
    stage = runner.parts[-1]
    assert stage.mtp
    site, captures = stage.mtp.site, stage.captures
    try:
        with checkpoint.reporting(progress=False), _uncaptured(runner, stage):
            calls = _recording(site)
            _drafts(runner, 1)
            if stage.fused:
                exercise(runner, chunk)
            with torch.inference_mode():
                findings = _hold_operators(stage, {n: calls[n] for n in stage.fused if n in calls})
            if failed := next((each for each in findings if each.fault), None):
                raise UnfitHead(f"{failed.name} was tried for it and {failed.fault}")
            site.operators = stage.site.operators
            if captures:
                _hold_mtp_graphs(runner, stage)
    finally:
        stage.captures, stage.stream.insists = captures, False


def _drafts(runner: Runner, token: int) -> list[list[int]]:
    assert runner.mtp
    return runner.mtp.propose([Feed(0, [token], 1, (0,))], [min(3, runner.context // 4)])


def _hold_mtp_graphs(runner: Runner, stage: Stage) -> None:
    """As `_hold_graph`, for a padded window that loses a draft and for the drafts that follow."""
    stage.captures = stage.stream.insists = True
    lines = []
    for token in 1, 2, 1:
        begun = runner.begin([Feed(0, [token] * 3, 3, (0,))])
        begun.finish(lambda *_: None)
        begun.commit([2])
        lines.append(_drafts(runner, token))
        runner.wipe(0)
    if lines[2] != lines[0]:
        raise UnfitHead(f"a graph of it gives other drafts than a plain launch: {_REPORT}")


@contextmanager
def _uncaptured(runner: Runner, stage: Stage) -> Iterator[None]:
    saved = [(each, each.captures) for each in runner.parts if each is not stage]
    for each in runner.parts:
        each.captures = False
    try:
        yield
    finally:
        for each, captures in saved:
            each.captures = captures
        stage.stream.close()


def exercise(runner: Runner, chunk: int = CHUNK) -> None:
    """Each kind of work: two chunks, a window with drafts of which some are kept, and a token."""
    rows = min(MAX_WINDOW_ROWS, runner.context // 4)
    passes = [
        (min(chunk, runner.max_chunk, runner.context - rows - 1), 0, 0),
        (_SHORT_CHUNK if chunk >= CHUNK and runner.context > 2 * chunk else 0, 0, 0),
        (rows, rows, rows // 2),
        (1, 1, 0),
    ]
    table = tuple(reversed(range(runner.pages)))  # not in order, so that the table matters
    for count, logits, rejected in passes:
        if count:
            tokens = [number % runner.vocab for number in range(count)]
            begun = runner.begin([Feed(0, tokens, logits, table)])
            begun.finish(lambda *_: None)
            begun.commit([count - rejected])
    runner.wipe(0)


def largest_pass(runner: Runner, chunk: int) -> None:
    """A chunk beside a whole window in every other slot. They share pages."""
    table = tuple(range(runner.pages))
    chunk = min(chunk, runner.context)
    rows = min(MAX_WINDOW_ROWS, chunk)
    counts = [*[rows] * (len(runner.marks) - 1), chunk]
    begun = runner.begin(
        [Feed(slot, [0] * count, rows, table) for slot, count in enumerate(counts)]
    )
    begun.finish(lambda *_: None)
    begun.discard()


def record(runner: Runner, stage: Stage, chunk: int = CHUNK) -> Calls:
    """The arguments that each of a stage's operators is given."""
    calls = _recording(stage.site)
    exercise(runner, chunk)
    return calls


def _recording(site: Site) -> Calls:
    """Gives a site the plain operators. The result fills as they are called."""
    calls: Calls = defaultdict(list)
    seen = set()

    def call(name: str, *arguments: Any) -> Any:
        if (kind := str([name, *map(_kind, arguments)])) not in seen:
            seen.add(kind)
            calls[name].append(arguments)
        return getattr(plain, name)(*arguments)

    site.operators = _operators(lambda name: partial(call, name))
    return calls


def _kind(argument: Any) -> Any:
    """All of an argument that may choose another kernel."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype
    if isinstance(argument, tuple):
        return [*map(_kind, argument)]
    if isinstance(argument, Batch):
        return argument.spans[0].after.length
    return getattr(argument, "kind", argument)


def _operators(choose: Callable[[str], Any]) -> Operators:
    return cast(Operators, SimpleNamespace(**{name: choose(name) for name in OPERATORS}))


def _fused(name: str) -> Any:
    from strata.models.pytorch.ops import fused  # needs Triton

    return getattr(fused, name)


def _hold_operators(stage: Stage, calls: Calls) -> list[Finding]:
    with stage.stream.entered():
        return [_hold(name, calls[name], stage) for name in OPERATORS if name in calls]


def _hold(name: str, calls: Sequence[tuple[Any, ...]], stage: Stage) -> Finding:
    # The fused twin goes first. It could otherwise pass on state that the plain one had stored.
    try:
        found = _answers(_fused(name), calls, stage.site.device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no Triton, no C compiler for it, or a card that it does not know
        return Finding(name, fault=_diagnosis(error, stage.site.device))
    return _compared(name, found, _answers(getattr(plain, name), calls, stage.site.device), stage)


def _answers(
    operator: Callable[..., Any], calls: Sequence[tuple[Any, ...]], device: torch.device
) -> list[Tensor]:
    """Noise replaces the activations: trained ones have outliers that make rounding look wrong."""
    generator = torch.Generator(device).manual_seed(0)

    def noise(argument: Any) -> Any:
        if isinstance(argument, Tensor) and argument.is_floating_point():
            return torch.empty_like(argument).normal_(generator=generator)
        return argument

    answers: list[Tensor] = []
    for arguments in calls:
        answer = operator(*map(noise, arguments))
        answers += answer if isinstance(answer, tuple) else [answer]
    return answers


def _compared(name: str, found: list[Tensor], expected: list[Tensor], stage: Stage) -> Finding:
    errors = torch.cat([_row_errors(*pair) for pair in zip(found, expected, strict=True)])
    error = float(errors.nan_to_num(torch.inf, torch.inf).max())
    if error <= TOLERANCES[stage.site.dtype]:
        return Finding(name, error)
    return Finding(name, error, f"its results are wrong, by {error:.2g} of their size: {_REPORT}")


def _row_errors(found: Tensor, expected: Tensor) -> Tensor:
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    errors: Tensor = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    return torch.where(expected.isfinite().all(1), errors, 0)  # NaN weights are for the guard


def _hold_graph(runner: Runner, stage: Stage) -> Finding:
    """A window is launched, another is captured, and then the graph is given the first again."""
    stage.captures = True
    logits: list[Tensor] = []
    for token in 1, 2, 1:
        begun = runner.begin([Feed(0, [token], 1, (0,))])
        begun.finish(lambda rows, _: logits.append(cast(Tensor, rows)[:1].cpu()))
        begun.discard()
    if not stage.stream.has_graphs:  # the stream has said why
        finding = Finding("graph", fault="the capture failed")
    elif (finding := _compared("graph", logits[2:], logits[:1], stage)).fault:
        _log.warning(
            f"{stage.site.device} runs uncaptured, which slows decoding, because a graph was "
            f"tried and {finding.fault}"
        )
    stage.captures = not finding.fault
    return finding


def _diagnosis(error: Exception, device: torch.device) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        if device.type == "xpu" or torch.version.hip:
            return "Triton is missing: reinstall your GPU's build of PyTorch, which brings it"
        package = "triton-windows" if sys.platform == "win32" else "triton"
        return f"Triton is missing: pip install {package}"
    if "compiler" in str(error).lower() or "returned non-zero exit status" in str(error):
        return (
            f"Triton cannot build its launcher ({gist(error)}): install a C compiler and Python's "
            "headers, such as build-essential and python3-dev"
        )
    return f"Triton failed ({gist(error)}): {_REPORT}"


def _warn(stage: Stage, findings: Sequence[Finding], *, uncaptured: bool) -> None:
    """One line for each cause."""
    for fault in dict.fromkeys(each.fault for each in findings if each.fault):
        names = [each.name for each in findings if each.fault == fault]
        cost = "which is slower"
        if uncaptured and not set(names) <= plain.CAPTURABLE:
            cost = "and so uncaptured, which is several times slower"
        _log.warning(
            f"{stage.site.device} runs {', '.join(names)} unfused, {cost}, because {fault}"
        )
