"""A model whose logits follow a script, under the real engine and kernels. It needs no PyTorch.

A script maps the tokens so far to the next id, or to a whole row of logits.
"""

import itertools
import zlib
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace

import numpy as np

from strata.config import MAX_WINDOW_ROWS, Config
from strata.engine.disk import Disk, private_folder
from strata.engine.load import build_engine
from strata.errors import OutOfMemoryError
from strata.sampling import Sampling
from strata.text import ChatTemplate, Tokenizer

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SPECIALS += ["<think>", "</think>", "<tool_call>", "</tool_call>"]
EOS = SPECIALS.index("<|im_end|>")
VOCAB = len(SPECIALS) + 256
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ByteVocabulary:
    size = VOCAB
    controls = {spelling: token for token, spelling in enumerate(SPECIALS)}  # noqa: RUF012

    def encode(self, text, *, controls, framed=False):
        for spelling, token in self.controls.items() if controls else ():
            if spelling in text:
                parts = [self.encode(part, controls=True) for part in text.split(spelling)]
                return [each for part in parts for each in (token, *part)][1:]
        return [len(SPECIALS) + byte for byte in text.encode()]

    def token_bytes(self, token):
        byte = token - len(SPECIALS)
        return SPECIALS[token].encode() if byte < 0 else bytes([byte])


def scripted_tokenizer(template=TEMPLATE):
    """One token a byte, and ChatML."""
    template = ChatTemplate({"default": template} if template else {}, {})
    return Tokenizer(ByteVocabulary(), template, [EOS], Sampling(temperature=0))


TOKENIZER = scripted_tokenizer()


def says(text):
    """The script of a model that answers every chat with `text`, and ends its turn."""
    opening, reply = TOKENIZER.encode("<|im_start|>assistant\n"), TOKENIZER.encode(text)

    def script(tokens):
        starts = [index for index, token in enumerate(tokens) if token == opening[0]]
        said = len(tokens) - starts[-1] - len(opening)
        return reply[said] if 0 <= said < len(reply) else EOS

    return script


def babbles(tokens, *, memory=None, alphabet=range(10, 40), spread=2.0):
    """Random logits that follow from the last `memory` tokens; from all of them by default."""
    recent = np.array(tokens[-memory:] if memory else tokens, np.int32)
    row = np.full(VOCAB, -50, np.float32)
    random = np.random.default_rng(zlib.crc32(recent.tobytes()))
    row[list(alphabet)] = spread * random.standard_normal(len(alphabet))
    return row


# One token's state. `prefix` stands for all tokens up to it, so misplaced state shows.
CELL = np.dtype(
    [("token", "i4"), ("prefix", "i8"), ("born", "i8"), ("nan", "?"), ("checked", "?")], align=True
)
KINDS = {
    "paged": {},
    "hybrid": {"rewinds": False},
    "whole": {"paged": False},
    "recurrent": {"paged": False, "rewinds": False},
}


def prefixes(tokens):
    return np.cumsum((np.asarray(tokens, np.int64) + 1) * (np.arange(len(tokens)) * 7919 + 1))


class ScriptedModel:
    """Holds its caller to the Model protocol, and keeps NaN for as long as a runner may.

    Its script sees the tokens that it finds in its own state.
    """

    vocab = VOCAB
    device = "cpu"
    max_chunk = 1024
    hardware = "CPU"
    runner = arithmetic = "scripted"
    mtp = None

    def __init__(
        self,
        script,
        *,
        slots=1,
        context=4096,
        paged=True,
        rewinds=True,
        pool=None,
        page_tokens=4,
        stages=1,
        token_bytes=1024,
        weights=1,
    ):
        """`pool` is in tokens. A model that is `paged` and `rewinds` has no state in its slots."""
        self.script, self.gpu = script, None
        self.context, self.rewinds, self.stages = context, rewinds, stages
        self.max_rows = slots * MAX_WINDOW_ROWS
        self.token_bytes, self.weight_bytes = token_bytes, weights
        self.page_tokens, self.page_bytes = page_tokens, paged * page_tokens * token_bytes
        self.pages = (
            -(-pool // page_tokens) if pool else slots * -(-context // page_tokens)
        ) + paged
        self.pool = np.zeros((self.pages * paged, page_tokens), CELL)
        self.stateful = not (paged and rewinds)
        self.states = [np.zeros(0, CELL) for _ in range(slots)]
        self.lengths, self.tables = [0] * slots, [()] * slots
        self.stale_nan = [False] * slots
        self.open = []
        self.passes = []
        """The feeds of each pass that was finished."""
        self.discards = self.overlaps = self.snapshots = 0
        self.out_of_memory = lambda feeds: False
        self.clock = itertools.count(1)

    def cells(self, slot, table=None):
        """What a slot holds: an array for its pages and one for its own state, if it has those."""
        found, length = [self.states[slot]] * self.stateful, self.lengths[slot]
        if self.page_bytes:
            pages = list((table or self.tables[slot])[: -(-length // self.page_tokens)])
            found.append(self.pool[pages].ravel()[:length])
        return found

    def poison(self, slot, position=0):
        if self.stateful:
            self.states[slot]["nan"][position] = True
        else:
            page, row = divmod(position, self.page_tokens)
            self.pool["nan"][self.tables[slot][page], row] = True

    def whole_passes(self, results):
        return None if self.stages > 1 else lambda feeds: self.begin(feeds, results[0])

    def begin(self, feeds, picks=None):
        """With `picks` it is a whole pass, whose logits are worked out at once."""
        assert len(self.open) < (min(self.stages, 2) if picks is None else 2)
        assert len({feed.slot for feed in feeds}) == len(feeds) > 0
        assert all(1 <= feed.rows <= min(len(feed.tokens), MAX_WINDOW_ROWS) for feed in feeds)
        if self.out_of_memory(feeds):
            raise OutOfMemoryError("out of memory")
        self.overlaps += len(self.open)
        begun = ScriptedPass(self, feeds)
        if picks is not None:
            begun.run_whole(picks)
        self.open.append(begun)
        return begun

    def seek(self, slot, length):
        assert not self.open
        if self.stateful:
            assert length in (0, self.lengths[slot]) or (
                self.rewinds and length < self.lengths[slot]
            )
            self._hold(slot, self.states[slot][:length])
        self.lengths[slot] = length

    def wipe(self, slot):
        self.seek(slot, 0)
        self.stale_nan[slot] = False

    def state_bytes(self, length):
        return self.stateful * length * self.token_bytes

    def snapshot(self, slot):
        assert not self.open
        self.snapshots += 1
        blob = self._blob(self.states[slot])
        return lambda: blob

    def restorer(self, snapshot):
        def restore(slot, length):
            self._hold(slot, self.unpack(snapshot).copy())
            self.lengths[slot] = len(self.states[slot])
            self._check_room()
            self.seek(slot, length)

        return restore

    def copy_page(self, source, target):
        assert not self.open and source != target
        self.pool[target] = self.pool[source]

    def fence(self):
        pass

    def read_pages(self, pages):
        return [self._blob(self.pool[page]) for page in pages]

    def write_pages(self, pages, blobs):
        self.pool[list(pages)] = [self.unpack(blob) for blob in blobs]

    def is_finite(self, blob, *, page):
        return not self.unpack(blob)["nan"].any()

    def unpack(self, blob):
        """The cells in a page or a snapshot, not copied."""
        return blob[: len(blob) // self.token_bytes * CELL.itemsize].view(CELL)

    def close(self):
        assert not self.open

    def _blob(self, cells):
        blob = np.zeros(len(cells) * self.token_bytes, np.uint8)
        self.unpack(blob)[:] = cells
        return blob

    def _hold(self, slot, cells):
        self.stale_nan[slot] |= bool(self.states[slot]["nan"].any())
        self.states[slot] = cells

    def _check_room(self):
        assert self.page_bytes or sum(self.lengths) <= self.pages * self.page_tokens


@dataclass(eq=False)
class ScriptedPass:
    model: ScriptedModel
    feeds: list
    logits = None
    is_finished = is_built_on = False

    def __post_init__(self):
        self.fresh, self.starts = {}, list(self.model.lengths)
        for feed in (feed for earlier in self.model.open for feed in earlier.feeds):
            self.starts[feed.slot] += len(feed.tokens)

    def run_whole(self, picks):
        fresh, picked = {}, {}
        for earlier in self.model.open:
            assert earlier.is_finished and all(feed.rows == 1 for feed in earlier.feeds)
            earlier.is_built_on, fresh = True, earlier.fresh
            picked = {feed.slot: max(picks[row], 0) for row, feed in enumerate(earlier.feeds)}
        self.feeds = [
            replace(feed, tokens=[int(picked[feed.slot])]) if feed.awaits_pick else feed
            for feed in self.feeds
        ]
        self._run(fresh)

    def finish(self, launch, *, capturable=False):
        assert self.model.open[0] is self
        self.model.passes.append(self.feeds)
        if self.logits is None:
            self._run({})
        launch(self.logits, None)
        self.is_finished = True
        return self.logits

    def commit(self, kept):
        model = self.model
        assert model.open.pop(0) is self
        for feed, count in zip(self.feeds, kept, strict=True):
            if not count:
                assert not feed.certain
                continue
            assert len(feed.tokens) - feed.rows < count <= len(feed.tokens)
            assert self.starts[feed.slot] == model.lengths[feed.slot], "a wrong look-ahead was kept"
            cells = self.fresh[feed.slot][:count]
            cells["checked"] = True
            self._write(feed, cells)
            if model.stateful:
                model.states[feed.slot] = np.concatenate([model.states[feed.slot], cells])
            model.lengths[feed.slot] += count
        model._check_room()

    def discard(self):
        assert self.model.open.pop() is self and not self.is_built_on
        assert not any(feed.certain for feed in self.feeds)
        self.model.discards += 1

    def _run(self, in_flight):
        none = np.zeros(0, CELL)
        rows = [self._rows(feed, in_flight.get(feed.slot, none)) for feed in self.feeds]
        self.logits = np.stack([row for each in rows for row in each])

    def _rows(self, feed, in_flight):
        model, start = self.model, self.starts[feed.slot]
        if start != model.lengths[feed.slot] + len(in_flight):  # it follows a rejected draft
            self._write(feed, np.zeros(len(feed.tokens), CELL))
            yield from np.full((feed.rows, VOCAB), np.nan, np.float32)
            return
        model.tables[feed.slot] = feed.pages
        held = model.cells(feed.slot)
        assert all(cells["checked"].all() for cells in held), "state of an uncommitted pass"
        held = [np.concatenate([cells, in_flight]) for cells in held]
        tokens = [*held[0]["token"].tolist(), *feed.tokens]
        assert len(tokens) <= min(model.context, len(feed.pages) * model.page_tokens)
        expected = prefixes(tokens)
        for cells in held:
            assert np.array_equal(cells["prefix"], expected[:start]), "another sequence's state"
        poisoned = model.stale_nan[feed.slot] or any(cells["nan"].any() for cells in held)
        fresh = self.fresh[feed.slot] = np.zeros(len(feed.tokens), CELL)
        fresh["token"], fresh["prefix"] = feed.tokens, expected[start:]
        fresh["born"], fresh["nan"] = next(model.clock), poisoned
        self._write(feed, fresh)
        for end in range(len(tokens) - feed.rows + 1, len(tokens) + 1):
            row = as_logits(model.script(tokens[:end]))
            yield row * np.float32("nan") if poisoned else row

    def _write(self, feed, cells):
        model = self.model
        for at, cell in enumerate(cells if model.page_bytes else (), self.starts[feed.slot]):
            model.pool[feed.pages[at // model.page_tokens], at % model.page_tokens] = cell


@dataclass
class ScriptedHead:
    """An MTP head, whose script sees the tokens that it finds in the model's state."""

    model: ScriptedModel
    script: object
    weight_bytes: int = 3

    def propose(self, feeds, counts):
        assert not self.model.open
        return list(map(self._line, feeds, counts))

    def _line(self, feed, count):
        held, (last,) = self.model.cells(feed.slot, feed.pages), feed.tokens
        tokens, line = [*held[0]["token"].tolist(), last], []
        assert all(np.array_equal(cells["prefix"], prefixes(tokens[:-1])) for cells in held)
        assert 0 < count < len(feed.pages) * self.model.page_tokens - len(tokens) + 1
        while len(line) < count and np.isfinite(row := as_logits(self.script(tokens + line))).all():
            line.append(int(row.argmax()))
        return line


class Background(Executor):
    """Runs each job at once; or, while `held`, only when `run` says so."""

    def __init__(self, held=False):
        self.held, self.jobs = held, []

    def submit(self, function, *arguments):
        self.jobs.append((future := Future(), function, arguments))
        if not self.held:
            self.run()
        return future

    def run(self, count=None):
        for _ in range(len(self.jobs[:count])):
            future, function, arguments = self.jobs.pop(0)
            future.set_result(function(*arguments))

    def shutdown(self):
        self.run()


def as_logits(next_token):
    """An id leads by 30, and the id after it comes second."""
    if isinstance(next_token, np.ndarray):
        return next_token.astype(np.float32)
    row = np.zeros(VOCAB, np.float32)
    row[next_token], row[(next_token + 1) % VOCAB] = 30, 10
    return row


def scripted_engine(
    script, *, draft=None, head=None, chunk=None, template=TEMPLATE, runs_ahead=False, **options
):
    """`draft` and `head` are scripts too. `options` are those of `LLM` or of `ScriptedModel`.

    The whole pool is used from the start, as on a GPU, unless `kv_cache_mib` is None. With
    `runs_ahead`, a model of one stage looks ahead as on a GPU.
    """
    names = options.keys() & {"paged", "rewinds", "pool", "page_tokens", "token_bytes"}
    shape = {name: options.pop(name) for name in names}
    given = {"draft_model": draft and "scripted", "backend": "numpy", "kv_cache_mib": 1}
    if options.get("pipeline_windows"):
        given["layer_split"] = "cpu,cpu"
    options = Config.resolve(**given | options)
    shape |= {"slots": options.slots, "context": options.context or 4096}
    model = ScriptedModel(script, stages=2 if options.layer_split else 1, weights=100, **shape)
    model.mtp = ScriptedHead(model, head) if head and options.uses_mtp else None
    draft_model = draft and ScriptedModel(draft, **shape)
    folder = options.cache_dir and private_folder(options.cache_dir)
    disk = folder and Disk(folder, options.cache_dir_mib * 2**20, "scripted")
    tokenizer = scripted_tokenizer(template)
    engine = build_engine(options, model, tokenizer, draft_model, chunk=chunk, disk=disk)
    engine.runs_ahead = runs_ahead and model.stages == 1
    for thread in "copier", "offloader", "finder", "writer":
        setattr(engine.transfers, thread, Background())
    return engine
