"""The tokenizer, chat template, stop tokens and sampling defaults that a GGUF file holds."""

from collections.abc import Mapping
from typing import Any

from strata.errors import ModelError
from strata.models.gguf.files import locate
from strata.models.gguf.header import Header, NeedsLlamaCpp, read_header
from strata.models.gguf.library import needed_because
from strata.sampling import Sampling
from strata.text.defaults import generation_defaults
from strata.text.gguf.native import NativeVocabulary
from strata.text.gguf.vocabulary import GgufVocabulary
from strata.text.template import ChatTemplate
from strata.text.tokenizer import Tokenizer

_TEMPLATE_KEYS = {
    "default": "tokenizer.chat_template",
    "tool_use": "tokenizer.chat_template.tool_use",
}
_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def read_tokenizer(name: str) -> Tokenizer:
    header = read_header(locate(name))
    vocabulary = _vocabulary(header)
    sources = {name: header.metadata.get(key) for name, key in _TEMPLATE_KEYS.items()}
    template = ChatTemplate(
        {name: str(source) for name, source in sources.items() if source},
        vocabulary.named,
        # llama.cpp adds it to every prompt, so templates that were written for it leave it out.
        opening=vocabulary.named["bos_token"] if vocabulary.adds_bos else "",
    )
    return Tokenizer(vocabulary, template, vocabulary.stops, _defaults(header.metadata))


def _vocabulary(header: Header) -> GgufVocabulary | NativeVocabulary:
    if "tokenizer.ggml.tokens" not in header.metadata:
        raise ModelError(f"{header.path} holds no tokenizer")
    try:
        return GgufVocabulary(header)
    except NeedsLlamaCpp as reason:
        needed_because(header.path, reason)
    return NativeVocabulary(header.path)


def _defaults(metadata: Mapping[str, Any]) -> Sampling:
    """The converter copies these from `generation_config.json`, but not `do_sample`."""
    given = {name: metadata[key] for name, key in _SAMPLING_KEYS.items() if key in metadata}
    # In float32, 0.6 has become 0.60000002.
    config = {name: round(v, 6) if isinstance(v, float) else v for name, v in given.items()}
    return generation_defaults(config | {"do_sample": bool(config.keys() - {"repetition_penalty"})})
