"""Puts an engine together from its options."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import version

from strata.config import Config
from strata.core.cache.prefix import PrefixCache
from strata.core.cache.tiers import Capacity
from strata.core.draft_cost import DraftCost
from strata.core.loops.markers import Markers
from strata.core.scheduler import Scheduler
from strata.core.sequence import Rules
from strata.engine.disk import Disk, private_folder
from strata.engine.proposers.draft_model import DraftModelProposer
from strata.engine.proposers.mtp import MtpProposer
from strata.engine.proposers.protocol import Proposer
from strata.engine.proposers.suffix import SuffixProposer
from strata.engine.step import Engine
from strata.engine.warm_up import tried_backend
from strata.errors import InputError, StrataError
from strata.kernels.backends import AUTO, REFERENCE, Backend, load_vendor
from strata.models.identity import weights_identity
from strata.models.load import load_model
from strata.models.names import is_gguf
from strata.models.protocol import Model
from strata.text import Tokenizer, load_tokenizer

# Decoding is bound by reading the weights, which a window's rows share; on a GPU, more so.
_CPU_ROWS = DraftCost(any=0.1, each=0.07, cheap_rows=16)
_GPU_ROWS = DraftCost(any=0.03, each=0.02, cheap_rows=32)
_SHORT_CHUNKS = 4  # so many make a long one
_LONGEST_SHORT_CHUNK = 448  # with the windows beside it, it fills four of a matmul's tiles


def load_engine(options: Config) -> Engine:
    """What is quick to check comes before the weights."""
    if options.backend not in (AUTO, REFERENCE):
        load_vendor(options.backend).devices()
    tokenizer_of = partial(load_tokenizer, trust_remote_code=options.trust_remote_code)
    tokenizer = tokenizer_of(options.model)
    if options.draft_model:
        _check_same_tokens(tokenizer, tokenizer_of(options.draft_model))
    folder = None if options.cache_dir is None else private_folder(options.cache_dir)
    weights = folder and weights_identity(options.model)
    share = None if options.draft_model else options.memory_share  # that one needs room too
    with ExitStack() as on_failure:
        model = load_model(replace(options, memory_share=share))
        on_failure.callback(model.close)
        draft_model = _load_draft_model(options, model)
        identity = f"{version('strata-decode')} {weights} {model.arithmetic} {model.page_tokens}"
        disk = Disk(folder, options.cache_dir_mib * 2**20, identity) if folder else None
        engine = build_engine(options, model, tokenizer, draft_model, disk=disk)
        on_failure.pop_all()
    return engine


def build_engine(
    options: Config,
    model: Model,
    tokenizer: Tokenizer,
    draft_model: Model | None = None,
    *,
    chunk: int | None = None,
    disk: Disk | None = None,
) -> Engine:
    """An engine round models that are already loaded."""
    rules = _rules(options, model, tokenizer, chunk)
    grows = model.device == "cpu" and model.page_bytes and not options.kv_cache_mib
    capacity = Capacity(
        slots=options.slots,
        page_tokens=model.page_tokens,
        pages=model.pages,
        page_bytes=model.page_bytes,
        state_bytes=model.state_bytes,
        rewinds=model.rewinds,
        host_bytes=options.conversation_cache_mib * 2**20,
        has_disk=disk is not None,
        kept_conversations=options.reserving_slots if grows else None,
    )
    backend = tried_backend(options, model)
    return Engine(
        model,
        tokenizer,
        backend.picker(vocab=model.vocab, max_rows=model.max_rows, guard=rules.config.nan_guard),
        Scheduler(rules, PrefixCache(capacity)),
        proposers=_proposers(model, draft_model, backend, rules),
        pipelined=options.pipeline_windows,
        disk=disk,
    )


def _rules(options: Config, model: Model, tokenizer: Tokenizer, chunk: int | None) -> Rules:
    spec = min(options.spec, model.max_rows // options.slots)
    return Rules(
        config=replace(options, spec=spec),
        vocab=model.vocab,
        context=model.context,
        chunk=chunk or model.max_chunk,
        short_chunk=chunk or min(model.max_chunk // _SHORT_CHUNKS, _LONGEST_SHORT_CHUNK),
        stop_tokens=tokenizer.stop_tokens,
        markers=Markers.from_tokenizer(tokenizer),
        # Under the probability rule, where windows begin shapes the reply.
        looks_ahead=options.verify == "match",
    )


def _check_same_tokens(target: Tokenizer, drafter: Tokenizer) -> None:
    # Models of one family often differ in their special tokens, which at worst costs a draft.
    special = {*target.vocabulary.controls.values(), *drafter.vocabulary.controls.values()}
    for token in range(min(target.size, drafter.size)):
        if token not in special and target.token_bytes(token) != drafter.token_bytes(token):
            raise InputError(
                f"the draft model spells id {token} differently from the model: --draft-model "
                "needs one with the same tokenizer, such as a smaller one of the same family"
            )


def _load_draft_model(options: Config, model: Model) -> Model | None:
    if options.draft_model is None:
        return None
    device = model.device if options.layer_split else options.device
    beside = replace(options, device=device, layer_split=None, context=model.context, spec=1)
    # It shares no prefixes, so it wants a context a slot. But llama.cpp cannot take less.
    contexts = model.pages * model.page_tokens // model.context
    spare = max(options.slots - contexts, 0) if is_gguf(options.draft_model) else 0
    beside = replace(beside, kv_dtype="auto", kv_cache_mib=None, memory_share=None, cpu_moe=None)
    if not is_gguf(options.draft_model):
        beside = replace(beside, runner="auto")
    elif options.runner == "auto" and is_gguf(options.model) and not model.page_bytes:
        beside = replace(beside, runner="llama.cpp")  # which runs the model, and has no pages
    try:
        return load_model(replace(beside, model=options.draft_model, spare_slots=spare))
    except StrataError as error:
        raise type(error)(f"the draft model: {error}") from error


def _proposers(
    model: Model, draft_model: Model | None, backend: Backend, rules: Rules
) -> list[Proposer]:
    rows = _CPU_ROWS if model.device == "cpu" else _GPU_ROWS

    def cost_with(weight_bytes: int) -> DraftCost:
        """Decoding is bound by reading the weights, so their size stands for a model's speed."""
        return replace(rows, each=rows.each + weight_bytes / model.weight_bytes)

    proposers: list[Proposer] = [SuffixProposer(rows)]
    if draft_model:
        cost = cost_with(draft_model.weight_bytes)
        proposers.append(_draft_model_proposer(draft_model, model, backend, rules, cost))
    elif model.mtp:
        proposers.append(MtpProposer(model.mtp, cost_with(model.mtp.weight_bytes)))
    return proposers


def _draft_model_proposer(
    draft_model: Model, model: Model, backend: Backend, rules: Rules, cost: DraftCost
) -> DraftModelProposer:
    if draft_model.vocab != model.vocab:
        raise InputError(
            f"the draft model has {draft_model.vocab} logits a row and the model {model.vocab}: "
            "--draft-model needs one with the same number"
        )
    return DraftModelProposer(
        draft_model,
        backend.picker(vocab=model.vocab, max_rows=draft_model.max_rows, guard=True),
        cost=cost,
        chunk=min(rules.short_chunk, draft_model.max_chunk),
        export=rules.config.verify == "probability",
    )
