"""Puts an engine together from its options."""

from contextlib import ExitStack
from dataclasses import replace

from strata.core.cache import PromptCache
from strata.core.job import Rules
from strata.core.loop_markers import Markers
from strata.core.machine import Machine
from strata.core.payoff import DraftCost
from strata.engine.decode import Engine
from strata.engine.drafter import ModelDrafter
from strata.engine.options import EngineOptions
from strata.errors import InputError, StrataError
from strata.kernels.backends import AUTO, REFERENCE, Backend, load_vendor, open_backend
from strata.models.load import load_model
from strata.models.protocol import Model
from strata.models.text import Tokenizer, load_tokenizer

# Decoding is bound by reading the weights, which a window's rows share; on a GPU, more so.
_CPU_ROWS, _GPU_ROWS = DraftCost(any=0.1, each=0.07), DraftCost(any=0.03, each=0.02)
_CPU_CHUNK, _GPU_CHUNK = 256, 512


def load_engine(options: EngineOptions) -> Engine:
    """What is quick to check comes before the weights."""
    if options.settings.backend not in (AUTO, REFERENCE):
        load_vendor(options.settings.backend).devices()
    tokenizer = _tokenizer(options.model.model, options)
    if options.draft_model:
        _check_same_tokens(tokenizer, _tokenizer(options.draft_model, options))
    with ExitStack() as on_failure:
        model = load_model(options.model)
        on_failure.callback(model.close)
        draft_model = _load_draft_model(options, model)
        engine = build_engine(options, model, tokenizer, draft_model)
        on_failure.pop_all()
    return engine


def build_engine(
    options: EngineOptions,
    model: Model,
    tokenizer: Tokenizer,
    draft_model: Model | None = None,
    *,
    chunk: int | None = None,
) -> Engine:
    """An engine round models that are already loaded."""
    rules = _rules(options, model, tokenizer, chunk)
    cache = PromptCache(
        slots=options.model.slots,
        budget=options.conversation_cache_mib * 2**20,
        state_bytes=model.state_bytes,
        rewinds=model.rewinds,
    )
    backend = open_backend(options.settings.backend, model.device)
    return Engine(
        model,
        tokenizer,
        backend.picker(vocab=model.vocab, max_rows=model.max_rows, guard=rules.settings.nan_guard),
        Machine(rules, cache),
        drafter=_drafter(options, draft_model, model, backend, rules) if draft_model else None,
        pipelined=options.pipeline_windows,
    )


def _rules(options: EngineOptions, model: Model, tokenizer: Tokenizer, chunk: int | None) -> Rules:
    on_cpu = model.device == "cpu"
    spec = min(options.settings.spec, model.max_rows // options.model.slots)
    return Rules(
        settings=replace(options.settings, spec=spec),
        vocab=model.vocab,
        context=model.context,
        chunk=chunk or (_CPU_CHUNK if on_cpu else _GPU_CHUNK),
        stop_tokens=tokenizer.stop_tokens,
        draft_cost=_CPU_ROWS if on_cpu else _GPU_ROWS,
        markers=Markers.from_tokenizer(tokenizer),
        # Under the probability rule, where windows begin shapes the reply, and a bet moves that.
        bets=options.verify == "match",
    )


def _tokenizer(name: str, options: EngineOptions) -> Tokenizer:
    return load_tokenizer(name, trust_remote_code=options.model.trust_remote_code)


def _check_same_tokens(target: Tokenizer, drafter: Tokenizer) -> None:
    # Models of one family often differ in their special tokens, which at worst costs a draft.
    special = {*target.vocabulary.controls.values(), *drafter.vocabulary.controls.values()}
    for token in range(min(target.size, drafter.size)):
        if token not in special and target.token_bytes(token) != drafter.token_bytes(token):
            raise InputError(
                f"the draft model spells id {token} differently from the model: --draft-model "
                "needs one with the same tokenizer, such as a smaller one of the same family"
            )


def _load_draft_model(options: EngineOptions, model: Model) -> Model | None:
    if options.draft_model is None:
        return None
    device = model.device if options.model.layer_split else options.model.device
    beside = replace(options.model, device=device, layer_split=None, context=model.context)
    try:
        return load_model(replace(beside, model=options.draft_model))
    except StrataError as error:
        raise type(error)(f"the draft model: {error}") from error


def _drafter(
    options: EngineOptions, draft_model: Model, model: Model, backend: Backend, rules: Rules
) -> ModelDrafter:
    if draft_model.vocab != model.vocab:
        raise InputError(
            f"the draft model has {draft_model.vocab} logits a row and the model {model.vocab}: "
            "--draft-model needs one with the same number"
        )
    # Decoding is bound by reading the weights, so their size stands for a model's speed.
    rows, one_draft = rules.draft_cost, draft_model.weight_bytes / model.weight_bytes
    return ModelDrafter(
        draft_model,
        backend.picker(vocab=model.vocab, max_rows=draft_model.max_rows, guard=True),
        cost=DraftCost(any=rows.any, each=rows.each + one_draft),
        chunk=rules.chunk,
        export=options.verify == "probability",
    )
