"""Text in and out, for every runner and front end. Loading a tokenizer reads no weights."""

from strata.models.text.detokenizer import Detokenizer
from strata.models.text.grammar import Grammar, GrammarCompiler
from strata.models.text.load import load_tokenizer
from strata.models.text.template import ChatTemplate, Message, Tool
from strata.models.text.tokenizer import Tokenizer

__all__ = [
    "ChatTemplate",
    "Detokenizer",
    "Grammar",
    "GrammarCompiler",
    "Message",
    "Tokenizer",
    "Tool",
    "load_tokenizer",
]
