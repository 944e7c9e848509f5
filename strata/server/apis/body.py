"""Reads request bodies, and holds the fields that the APIs share. Unknown fields are ignored."""

import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NoReturn, Self, TypeAlias, TypeVar

from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field, ValidationError

from strata.chat.ask import MAX_CHOICES, MAX_NESTING, Ask, Chat, Json, Raw, is_deeper
from strata.chat.shapes import Gbnf, OneOf, Regex, Schema, Shape
from strata.config import LoopLevel, setting
from strata.encoding import well_formed
from strata.errors import InputError
from strata.sampling import MAX_TOP_LOGPROBS, Sampling

# Parsing holds the interpreter, and takes some 100 bytes for each value, however short its text.
MAX_CONTAINERS, MAX_VALUES = 2**17, 2**20
MAX_NAME_CHARACTERS = 256
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_TOOLS = 512
MAX_BIASES = 2**18
MAX_GRAMMAR_CHARACTERS = 2**18

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_SLICE_BYTES = 2**18
_SAMPLING_FIELDS = {*vars(Sampling())}

_T = TypeVar("_T")


def _biases(given: object) -> object:
    """Pydantic would go on past a bad entry, and keep an error for each."""
    if not isinstance(given, dict):
        return given
    if len(given) > MAX_BIASES:
        raise ValueError(f"at most {MAX_BIASES} entries")
    try:
        return {int(token): float(bias) for token, bias in given.items()}
    except (OverflowError, TypeError, ValueError):
        raise ValueError("it must map token ids to numbers") from None


# A call into Python for each item lets other threads run while a long list is checked.
Many: TypeAlias = Annotated[
    list[Annotated[_T, BeforeValidator(lambda item: item)]], Field(fail_fast=True)
]
Count: TypeAlias = Annotated[int, Field(ge=0)]
Choices: TypeAlias = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobs: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Name: TypeAlias = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]
Stop: TypeAlias = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops: TypeAlias = Annotated[list[Stop], Field(max_length=MAX_STOPS)]
ToolName: TypeAlias = Annotated[Name, Field(pattern=r"^[^\s<>\"\\]+$")]
Grammar: TypeAlias = Annotated[str, Field(max_length=MAX_GRAMMAR_CHARACTERS)]


class JsonBody(BaseModel):
    unsupported: ClassVar[Sequence[str]] = ()
    """Fields that would change the answer, and so cannot be ignored."""

    @classmethod
    def read(cls, raw: bytes) -> Self:
        data = read_json(raw)
        if not isinstance(data, dict):
            raise InputError("the body must be a JSON object")
        for name in cls.unsupported:
            if data.get(name):
                refuse(name)
        return cls.checked(data)

    @classmethod
    def checked(cls, data: Json) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError(_explained(error)) from None


class StructuredOutputs(BaseModel):
    """vLLM's."""

    definition: Json | Grammar | None = Field(None, alias="json")
    regex: Grammar | None = None
    choice: Many[Grammar] | None = None
    grammar: Grammar | None = None
    json_object: bool | None = None
    structural_tag: Any = None

    def shapes(self) -> list[Shape]:
        if self.structural_tag:
            refuse("structured_outputs.structural_tag")
        schema = (
            read_json(self.definition.encode())
            if isinstance(self.definition, str)
            else self.definition
        )
        if not isinstance(schema, dict | None):
            raise InputError("a JSON schema must be an object")
        shapes = [
            None if schema is None else Schema(schema, strict=False),
            Schema({"type": "object"}) if self.json_object else None,
            Regex(self.regex) if self.regex else None,
            OneOf(self.choice) if self.choice else None,
            Gbnf(self.grammar) if self.grammar else None,
        ]
        return [shape for shape in shapes if shape]


class Body(JsonBody):
    model: Name | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_biases)] | None = None
    loop_break: bool | LoopLevel | None = None
    ignore_eos: bool | None = None

    # llama-server's and vLLM's ways to shape an answer
    grammar: Grammar | None = None
    json_schema: Json | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | Grammar | None = None
    guided_regex: Grammar | None = None
    guided_choice: Many[Grammar] | None = None
    guided_grammar: Grammar | None = None

    @property
    def loop_level(self) -> LoopLevel | None:
        return None if self.loop_break is None else setting("loop_break", self.loop_break)

    @abstractmethod
    def ask(self) -> Ask: ...

    def _ask(self, prompt: Chat | Raw, shape: Shape | None, **fields: Any) -> Ask:
        """`shape` is from the API's own field for it."""
        flat = StructuredOutputs(
            json=self.guided_json if self.json_schema is None else self.json_schema,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.grammar or self.guided_grammar,
        )
        shapes = [*flat.shapes(), *([shape] if shape else ())]
        shapes += self.structured_outputs.shapes() if self.structured_outputs else ()
        if len(shapes) > 1:
            raise InputError(
                "give only one of a JSON schema, a grammar, a regex and a list of choices"
            )
        return Ask(
            prompt=prompt,
            sampling=Sampling(**{name: getattr(self, name) for name in _SAMPLING_FIELDS}),
            shape=shapes[0] if shapes else None,
            streams_calls=bool(self.stream),
            loop_break=self.loop_level,
            ignore_eos=bool(self.ignore_eos),
            **fields,
        )


class ConversationBody(Body):
    """The fields of the three APIs that go through the chat template."""

    chat_template_kwargs: Json | None = None
    thinking_budget_tokens: Annotated[int, Field(ge=-1, lt=2**31)] | None = Field(
        None,
        validation_alias=AliasChoices(
            "thinking_budget_tokens",  # llama-server
            "reasoning_budget_tokens",
            "thinking_token_budget",  # vLLM
            "thinking_budget",  # Qwen Code
            AliasPath("thinking", "budget_tokens"),  # Anthropic
            AliasPath("reasoning", "max_tokens"),  # OpenRouter
        ),
    )

    @abstractmethod
    def chat(self) -> Chat: ...

    def _ask(self, prompt: Chat | Raw, shape: Shape | None, **fields: Any) -> Ask:
        return super()._ask(prompt, shape, thinking_budget=self.thinking_budget_tokens, **fields)


def refuse(what: str) -> NoReturn:
    raise InputError(f"{what} is not supported")


def read_json(raw: bytes) -> Any:
    if len(raw) > MAX_CONTAINERS:
        _check_count(raw)
    too_deep = InputError(f"the body is nested more than {MAX_NESTING} deep")
    try:
        data = json.loads(raw.decode("utf-8-sig"), parse_constant=_no_constant)
        if is_deeper(data, MAX_NESTING):
            raise too_deep
    except RecursionError:
        raise too_deep from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"the body is not JSON in UTF-8: {error}") from None
    return _well_formed(data) if _SURROGATE_ESCAPE.search(raw) else data


def _check_count(raw: bytes) -> None:
    containers = values = quotes = 0
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    for start in range(0, len(unescaped), _SLICE_BYTES):
        stretches = unescaped[start : start + _SLICE_BYTES].split(b'"')
        outside_strings = b"".join(stretches[quotes % 2 :: 2])
        quotes += len(stretches) - 1
        containers += outside_strings.count(b"{") + outside_strings.count(b"[")
        values += outside_strings.count(b",")
        if containers > MAX_CONTAINERS or values > MAX_VALUES:
            raise InputError(
                f"the body has over {MAX_CONTAINERS} objects and arrays, or {MAX_VALUES} values"
            )


def _no_constant(spelling: str) -> NoReturn:
    raise ValueError(f"it holds {spelling}")


def _well_formed(data: object) -> Any:
    return json.loads(well_formed(json.dumps(data, ensure_ascii=False)))


def _explained(error: ValidationError) -> str:
    """Of a union's failures, the client meant the deepest, and one with the right type."""
    errors = error.errors(include_url=False)[:16]
    worst = max(errors, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    steps = [str(step)[:40] for step in worst["loc"]]
    named = [step for step in steps if _is_field(step)]
    given = "" if isinstance(worst["input"], dict | list) else f", not {worst['input']!r:.40}"
    return f"{'.'.join(named)}: {worst['msg']}{given}"


def _is_field(step: str) -> bool:
    """Pydantic also puts the name of a union's member in a location."""
    return bool(re.fullmatch(r"[a-z0-9_]+", step)) and step not in ("str", "bool", "int")
