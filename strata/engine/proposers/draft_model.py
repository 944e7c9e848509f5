"""A small model drafts for a large one.

The drafter's slots hold committed tokens only: it reads its own drafts in passes that it discards.
So it rewinds within a reply only when a loop is undone, and a recurrent model can draft too.
"""

from collections import abc, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import repeat

from strata.config import MAX_WINDOW_ROWS
from strata.core.cache.pool import PagePool
from strata.core.cache.tree import shared_length
from strata.core.draft_cost import DraftCost, HitRate
from strata.core.plan import Part
from strata.core.sequence import Sequence, State
from strata.engine.rows import Rows
from strata.errors import OutOfMemoryError
from strata.kernels.picker import Picker
from strata.kernels.window import Array, Draw, Verdict, Window
from strata.models.protocol import Feed, Model

_PRIOR_HIT_RATE = 0.8


@dataclass(eq=False, slots=True)
class _Track:
    """The drafter's side of one request."""

    sequence: Sequence
    rows: Rows
    slot: int
    held: list[int]
    rate: HitRate = field(default_factory=lambda: HitRate(_PRIOR_HIT_RATE))
    line: list[int] = field(default_factory=list)
    """What the drafter expects from position `line_start` on."""
    line_start: int = 0
    wanted: int = 0
    """How long the line is worth making."""

    @property
    def unread(self) -> int:
        return len(self.sequence.tokens) - len(self.held) if self.wanted else 0

    def score_line(self) -> None:
        """Hold the last line against the tokens that have come since, if any have."""
        if self.line and (came := self.sequence.tokens[self.line_start :]):
            self.rate.score(self.line, came)
            self.line = []


class DraftModelProposer:
    looks_ahead = True

    def __init__(
        self, model: Model, picker: Picker, *, cost: DraftCost, chunk: int, export: bool
    ) -> None:
        """With `export`, the drafter keeps what it drew from, for the probability rule."""
        self.model = model
        self._picker = picker
        self._cost = cost
        self._chunk = chunk
        self._pool = PagePool(model.pages)
        self._tables: dict[int, tuple[int, ...]] = defaultdict(tuple)
        self._export = export
        self._tracks: dict[int, _Track] = {}
        self._probabilities: dict[int, Array] = {}

    def draft(self, parts: list[Part], rows: Mapping[Hashable, Rows]) -> list[Part]:
        """Draft for the parts that suffix drafts do not fill. Returns those that are to run now."""
        unfilled = (part for part in parts if len(part.guessed) < part.room)
        most = self._most(parts)
        tracks = {part: self._track(part, rows[part.sequence.key], most) for part in unfilled}
        try:
            self._fill(tracks)
        except OutOfMemoryError:
            for track in tracks.values():
                self._drop(track)
        # Under the probability rule drafts shape the reply, which must not depend on whether the
        # drafter had the prompt cached. So a request waits until the drafter has read it.
        waiting = [part for part, track in tracks.items() if self._export and track.unread]
        return [part for part in parts if part not in waiting]

    def may_draft(self, parts: list[Part]) -> bool:
        most = self._most(parts)
        for part in (part for part in parts if part.room and most):
            track = self._tracks.get(part.sequence.slot.index)
            if track is None or track.sequence is not part.sequence:
                return True
            if self._count(track, part, most):
                return True
        return False

    def prepare(self, sequence: Sequence) -> None:
        """Its work is the device's."""

    def wipe(self) -> None:
        for track in self._tracks.values():
            self._empty(track)

    def cut_back(self, sequence: Sequence) -> None:
        """Forget whatever was undone of a sequence, in each slot that it has had."""
        for track in self._tracks.values():
            if track.sequence is sequence and len(track.held) >= len(sequence.tokens):
                track.held, track.line = self._cut_back(track, sequence.tokens), []

    def close(self) -> None:
        self.model.close()

    def _most(self, parts: list[Part]) -> int:
        # Under the probability rule the count shapes the reply, so neighbours must not change it.
        return self._cost.most_among(1 if self._export else sum(bool(p.room) for p in parts))

    def _count(self, track: _Track, part: Part, most: int) -> int:
        """How many drafts pay best."""
        track.score_line()
        count, _ = self._cost.best(repeat(track.rate.value, min(part.room, most)))
        if not count:
            track.rate.rest()
        return count

    def _track(self, part: Part, rows: Rows, most: int) -> _Track:
        slot = part.sequence.slot.index
        track = self._tracks.get(slot)
        if track is None or track.sequence is not part.sequence:
            held = self._cut_back(track, part.sequence.tokens) if track else []
            track = self._tracks[slot] = _Track(part.sequence, rows, slot, held)
        count = self._count(track, part, most)
        if count and not self._has_pages(track):
            count = 0
        track.wanted = min(len(part.assumed) + count, MAX_WINDOW_ROWS) if count else 0
        return track

    def _cut_back(self, track: _Track, tokens: list[int]) -> list[int]:
        """What a new request can keep of the one that had its slot before."""
        length = min(shared_length(track.held, tokens), len(tokens) - 1)
        if length < len(track.held):
            length = length if self.model.rewinds else 0
            self.model.seek(track.slot, length)
        return track.held[:length]

    def _fill(self, tracks: Mapping[Part, _Track]) -> None:
        self._read([track for track in tracks.values() if track.unread])
        for part, track in tracks.items():
            if part.assumed and track.line:
                track.line = list(part.assumed)
        while short := [track for track in tracks.values() if 0 < len(track.line) < track.wanted]:
            self._lengthen(short)
        for part, track in tracks.items():
            self._hand_over(track, part)

    def _hand_over(self, track: _Track, part: Part) -> None:
        assumed = len(part.assumed)
        guessed = track.line[assumed : track.wanted]
        if guessed and track.line[:assumed] == list(part.assumed):
            part.guessed = guessed
            if self._export:
                part.probabilities = self._probabilities[track.slot][: len(guessed)]

    def _read(self, tracks: list[_Track]) -> None:
        """Read committed tokens, a chunk in all. Whoever gets to their end has a first draft."""
        if not tracks:
            return
        for track in tracks:
            track.line = []  # one may be left from before a wipe
        share = max(self._chunk // len(tracks), 2 * MAX_WINDOW_ROWS)
        unread = [
            track.sequence.tokens[len(track.held) : len(track.held) + share] for track in tracks
        ]
        feeds = [self._feed(track, new, 1) for track, new in zip(tracks, unread, strict=True)]
        verdicts = self._run(feeds, [self._window(track, 0) for track in tracks], keep=True)
        for track, new, verdict in zip(tracks, unread, verdicts, strict=True):
            track.held += new
            track.line, track.line_start = [] if track.unread else verdict.tokens, len(track.held)
            if verdict.nonfinite:
                self._drop(track)

    def _lengthen(self, tracks: list[_Track]) -> None:
        """Verify each line with the model that wrote it, which adds one pick to it."""
        feeds = [self._feed(track, track.line, len(track.line)) for track in tracks]
        verdicts = self._run(feeds, [self._window(track, 1) for track in tracks], keep=False)
        for track, verdict in zip(tracks, verdicts, strict=True):
            line = track.line[:1] + verdict.tokens
            if len(line) <= len(track.line):  # no token was left, or rounding changed a pick
                track.wanted = len(line)
            track.line = line
            if verdict.nonfinite:
                self._drop(track)

    def _window(self, track: _Track, first: int) -> Window:
        """The rows for the line's tokens from index `first` on, and for one more."""
        window = track.rows.next_window(track.sequence.tokens, track.line)
        window.position += first
        window.drafts = track.line[first:]
        if window.mask is not None:
            window.mask = window.mask[first:]
        # Under the match rule the drafter shares the target's random numbers, so more drafts hold.
        if self._export:
            if track.slot not in self._probabilities:
                self._probabilities[track.slot] = self._picker.new_probabilities(MAX_WINDOW_ROWS)
            window.draw = Draw.DRAFT
            window.export = self._probabilities[track.slot][first : len(track.line) + 1]
        return window

    def _run(
        self, feeds: abc.Sequence[Feed], windows: abc.Sequence[Window], keep: bool
    ) -> list[Verdict]:
        forward = self.model.begin(feeds)
        self._picker.load(windows)
        forward.finish(self._picker.launch, capturable=self._picker.capturable)
        verdicts = self._picker.collect()
        if keep:
            forward.commit([len(feed.tokens) for feed in feeds])
        else:
            forward.discard()
        return verdicts

    def _has_pages(self, track: _Track) -> bool:
        """For all of its tokens and a line. What is kept of other requests makes room for them."""
        length = min(len(track.sequence.tokens) + MAX_WINDOW_ROWS, self.model.context)
        table = self._tables[track.slot]
        count = -(-length // self.model.page_tokens) - len(table)
        if count < 0:
            self._pool.release(table[count:])
            self._tables[track.slot] = table[:count]
        for other in self._tracks.values() if count > self._pool.free else ():
            if other.sequence.state is not State.DECODE or other.sequence.slot.index != other.slot:
                self._empty(other)
        if 0 < count <= self._pool.free:
            self._tables[track.slot] += tuple(
                self._pool.allocate(count, table[-1] if table else -1)
            )
            return True
        return count <= 0

    def _feed(self, track: _Track, tokens: list[int], rows: int) -> Feed:
        return Feed(track.slot, tokens, rows, self._tables[track.slot])

    def _empty(self, track: _Track) -> None:
        self.model.wipe(track.slot)
        self._pool.release(self._tables.pop(track.slot, ()))
        track.held = []

    def _drop(self, track: _Track) -> None:
        """The miss is counted, so that a drafter which stays broken is soon left alone."""
        self._empty(track)
        track.line, track.wanted = [], 0
        track.rate.record(False)
