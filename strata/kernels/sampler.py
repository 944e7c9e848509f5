"""The kernels, for somebody else's engine."""

import threading
from collections.abc import Sequence
from typing import Unpack

from strata.config import setting
from strata.errors import InputError
from strata.kernels.arguments import Context, Ids, Packer, Positions, Samplings
from strata.kernels.arrays import LOGIT_TYPES, View, producer_stream, view_of
from strata.kernels.backends import AUTO, open_backend
from strata.kernels.picker import Picker, Result
from strata.kernels.window import Array, Picks, Verdict
from strata.sampling import Sampling

_NEUTRAL = Sampling()
_KEPT_PICKERS = 8


class Sampler:
    """Checks, samples and verifies `[rows, vocab]` logits in float32, float16 or bfloat16.

    `stream` is a CUDA or HIP stream or its handle; for a PyTorch tensor it defaults to PyTorch's
    current one. The other keywords are `history`, `prompt`, `reply`, `mask`, `ban`, `ban_bias`,
    `allow_neg_inf` and `logprobs`, described in docs/internals/sampler.md.
    """

    def __init__(self, backend: str | None = None, *, nan_guard: bool | None = None) -> None:
        self._backend: str = setting("backend", backend)
        self._guard: bool = setting("nan_guard", nan_guard)
        self._pickers: dict[tuple[str, int], tuple[Picker, Packer]] = {}
        self._lock = threading.Lock()
        if self._backend != AUTO:
            open_backend(self._backend)  # a missing one fails here, not at the first call

    def sample(
        self,
        logits: Array,
        sampling: Samplings = _NEUTRAL,
        positions: Positions = None,
        *,
        stream: object = None,
        **context: Unpack[Context],
    ) -> Picks:
        """Pick a token on every row. Positions default to the rows' numbers."""
        with self._lock:
            return self._start(logits, sampling, positions, None, None, stream, context).picks()

    def verify(
        self,
        logits: Array,
        drafts: Ids,
        sampling: Sampling = _NEUTRAL,
        position: int = 0,
        *,
        draft_probabilities: Array | None = None,
        stream: object = None,
        **context: Unpack[Context],
    ) -> Verdict:
        """Verify one window of `len(drafts) + 1` rows, whose first row picks at `position`.

        With `draft_probabilities`, float32 `[len(drafts), vocab]`, the probability rule applies.
        """
        with self._lock:
            return self._start(
                logits, sampling, position, [drafts], draft_probabilities, stream, context
            ).collect()[0]

    def verify_batch(
        self,
        logits: Array,
        drafts: Sequence[Ids],
        sampling: Samplings,
        positions: Positions,
        *,
        draft_probabilities: Array | None = None,
        stream: object = None,
        **context: Unpack[Context],
    ) -> list[Verdict]:
        """Verify several windows, whose rows and draft probabilities follow one another."""
        with self._lock:
            return self._start(
                logits, sampling, positions, drafts, draft_probabilities, stream, context
            ).collect()

    def plan(self, logits: Array) -> "Plan":
        """The form that does not wait, for logits of this shape, type and device."""
        view = view_of("logits", logits, LOGIT_TYPES)
        return Plan(self._new_picker(view, view.shape[0]), logits)

    def _start(
        self,
        logits: Array,
        sampling: Samplings,
        positions: Positions,
        drafts: Sequence[Ids] | None,
        q: Array | None,
        stream: object,
        context: Context,
    ) -> Picker:
        handle = _handle(stream, logits)
        view = view_of("logits", logits, LOGIT_TYPES, handle)
        rows, vocab = view.shape
        kept = self._pickers.get((view.device, vocab))
        picker, packer = kept if kept and kept[0].max_rows >= rows else self._add_picker(view)
        batch = packer.pack(rows, sampling, drafts, q, context)
        # While the device scans the logits, the host has time for positions and drafts.
        may_scan = batch is picker.batch and not packer.drafts_are_history
        pick = picker.scan_ahead(view, handle) if may_scan else None
        packer.add_words(positions, drafts)
        picker.load_batch(batch, handle)
        if pick:
            pick(handle)
        else:
            picker.launch_view(view, handle)
        return picker

    def _add_picker(self, logits: View) -> tuple[Picker, Packer]:
        rows, vocab = logits.shape
        if len(self._pickers) >= _KEPT_PICKERS:
            del self._pickers[next(iter(self._pickers))]
        both = self._pickers[logits.device, vocab] = self._new_picker(logits, rows), Packer(vocab)
        return both

    def _new_picker(self, logits: View, rows: int) -> Picker:
        backend = open_backend(self._backend, logits.device)
        return backend.picker(vocab=logits.shape[1], max_rows=max(rows, 1), guard=self._guard)


class Plan:
    """A call in three steps, made by `Sampler.plan`: `load`, `launch`, then read the results.

    `launch` does not wait and allocates nothing, so a CUDA graph can record it. Each rerun
    follows the latest `load`.
    """

    def __init__(self, picker: Picker, logits: Array) -> None:
        self._picker = picker
        self._packer = Packer(picker.vocab)
        self._logits = logits
        self.launch()  # with no row loaded: it compiles now, outside any capture

    def load(
        self,
        sampling: Samplings,
        positions: Positions,
        *,
        drafts: Sequence[Ids] | None = None,
        draft_probabilities: Array | None = None,
        stream: object = None,
        **context: Unpack[Context],
    ) -> None:
        """Queue the arguments of `Sampler.sample` or, with `drafts`, of `Sampler.verify_batch`."""
        rows = self._picker.max_rows
        batch = self._packer.pack(rows, sampling, drafts, draft_probabilities, context)
        self._packer.add_words(positions, drafts)
        self._picker.load_batch(batch, _handle(stream, self._logits))

    def launch(self, logits: Array | None = None, *, stream: object = None) -> None:
        """Queue the kernels: on `logits`, or on the array that the plan was made for."""
        logits = self._logits if logits is None else logits
        self._picker.launch(logits, _handle(stream, logits))

    @property
    def tokens(self) -> Array:
        """int32 `[rows]` on the backend's device: each row's pick, or -1."""
        return self._picker.device_results[Result.TOKEN.value]

    @property
    def accepted(self) -> Array:
        """int32 `[rows]`, likewise. At a window's first row: its accepted drafts; -1 if flagged."""
        return self._picker.device_results[Result.ACCEPTED.value]

    def picks(self, *, stream: object = None) -> Picks:
        """Wait for the latest launch or run of its graph, and give every row's result."""
        self._picker.stream = _handle(stream, self._logits)
        return self._picker.picks()

    def verdicts(self, *, stream: object = None) -> list[Verdict]:
        """Wait for the latest launch or run of its graph, and give every window's result."""
        self._picker.stream = _handle(stream, self._logits)
        return self._picker.collect()


def _handle(stream: object, logits: Array) -> int:
    if stream is None:
        return producer_stream(logits)
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        kind = type(stream).__name__
        raise InputError(f"stream must be a PyTorch or CuPy stream, or a handle, not {kind}")
    return handle
