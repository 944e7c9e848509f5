"""Turns an `Ask` into engine requests. It tokenises, so a server runs it off the event loop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from strata.chat import breaker, halt
from strata.chat.ask import MAX_CHOICES, Ask, Chat, Raw, ToolUse
from strata.chat.breaker import Loop, Stage
from strata.chat.history import normalised
from strata.chat.hold import Hold
from strata.chat.renderer import Renderer, check_tokens
from strata.chat.reply import ReplyFormat, ReplyParser
from strata.chat.steps import CallKey
from strata.config import ChatConfig, LoopLevel
from strata.core.request import Request
from strata.errors import InputError
from strata.sampling import SEED_BITS, with_defaults, with_seed
from strata.text import Tokenizer

_MAX_SCHEMAS_CHARACTERS = 2**20

_SEED_STEP = 0x9E3779B97F4A7C15  # not 1, or seeds 7 and 8 would share most of their choices
_BAN = -100.0
_NOTED = "gave the model a note"
_WITHHELD = "withheld a call and decoded the turn again"
_IN_WORDS = "allowed no call, so that the model answers in words"
_LAST_LINE = "[Strata stopped a loop: the model kept making the same tool calls.]"


@dataclass(frozen=True)
class Order:
    """One choice: what the engine gets, and how its reply is to be read."""

    request: Request
    parser: ReplyParser
    echo: str = ""
    one_call: bool = False
    """The reply ends after its first call."""
    repairs: Sequence[str] = ()
    """What was left out of the request, or changed in it."""
    loop: str = ""
    """What is done about a loop across turns."""
    hold: Hold | None = None
    then: "Order | None" = None
    """The next try, if the reply is withheld."""
    last_line: str = ""
    """Tells the person why the reply has no call."""


class Prompter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        config: ChatConfig,
        *,
        stream_arguments: bool = False,
        loop_break: LoopLevel = "off",
    ) -> None:
        tokenizer.template.check()
        self.tokenizer = tokenizer
        self._config, self._streams_calls = config, stream_arguments
        self._loop_break = loop_break
        self._format = ReplyFormat(tokenizer, config.tool_format)
        spell = self._format.spell if self._format.name else None
        self.renderer = Renderer(tokenizer, config.chat_template_kwargs or {}, spell)

    def orders(self, ask: Ask, context: int, *, loose: bool = False) -> list[Order]:
        """`n` for each prompt, in order. `loose`: the grammar of `strict_tools` failed."""
        if isinstance(ask.prompt, Raw):
            return self._raw_orders(ask, ask.prompt, context)
        return self._chat_orders(ask, ask.prompt, context, loose)

    def noted(self, chat: Chat, level: LoopLevel | None) -> tuple[Chat, Loop | None]:
        """With the notes on its loops across turns, if the request's level or ours has those."""
        if (level or self._loop_break) != "agent":
            return chat, None
        repairs = list(chat.repairs)
        messages, loop = breaker.noted(normalised(chat.messages, repairs))
        return replace(chat, messages=messages, repairs=repairs), loop

    def _chat_orders(self, ask: Ask, chat: Chat, context: int, loose: bool) -> list[Order]:
        use = chat.tool_use
        if use.required and not use.callable:
            wanted = f"the tool {use.only!r:.80}" if use.only else "a call"
            raise InputError(
                f"tool_choice asks for {wanted}, but tools has no such tool; "
                "hosted ones do not count"
            )
        if chat.continues and (ask.shape is not None or use.required):
            raise InputError(
                "a prefilled reply cannot be held to a schema or forced to call a tool"
            )
        chat, loop = self.noted(chat, ask.loop_break)
        if loop is None:
            return self._turn(ask, chat, use, context, loose)
        if loop.stage is Stage.NOTE or use.required or not use.tools:
            orders = self._turn(ask, chat, use, context, loose)
            return [replace(order, loop=loop.report(_NOTED)) for order in orders]
        if loop.stage is Stage.WORDS:
            return self._in_words(ask, chat, loop, context)
        # Later tries are made ready now, since a server may not tokenise once it decodes.
        orders = self._in_words(ask, _with_note(chat, loop, breaker.ANSWER), loop, context)
        calls = {step.call.key for step in loop.cycle.steps}
        for told, action in (_with_note(chat, loop, breaker.WITHHELD), _WITHHELD), (chat, _NOTED):
            tries = self._turn(ask, told, use, context, loose)
            orders = [
                replace(self._held(ask, use, order, calls), loop=loop.report(action), then=then)
                for order, then in zip(tries, orders, strict=True)
            ]
        return orders

    def _in_words(self, ask: Ask, chat: Chat, loop: Loop, context: int) -> list[Order]:
        """The tools stay in the prompt, and so it stays cached."""
        report = loop.report(_IN_WORDS)
        if ask.shape is not None:
            return [replace(x, loop=report) for x in self._turn(ask, chat, ToolUse(), context)]
        opener, closer = self._format.call_markers
        # Part of a marker is never banned: other words need it, and the model would go round it.
        if len(ids := self.tokenizer.vocabulary.encode(opener, controls=True)) == 1:
            sampling = with_defaults(ask.sampling, self.tokenizer.defaults)
            bias = {**(sampling.logit_bias or {}), ids[0]: _BAN}
            ask = replace(ask, sampling=replace(sampling, logit_bias=bias))
        return [
            replace(
                self._held(ask, chat.tool_use, order, None, closer),
                loop=report,
                last_line=_LAST_LINE,
            )
            for order in self._turn(ask, chat, ToolUse(), context)
        ]

    def _held(
        self, ask: Ask, use: ToolUse, order: Order, calls: set[CallKey] | None, closer: str = ""
    ) -> Order:
        parser = self._format.parser(order.request.tokens, use, stops=ask.stops)
        return replace(order, hold=Hold(parser, calls, one_call=order.one_call, closer=closer))

    def _turn(
        self, ask: Ask, chat: Chat, use: ToolUse, context: int, loose: bool = False
    ) -> list[Order]:
        """`use` is what the reply may call. The prompt shows the chat's own tools."""
        repairs = list(chat.repairs)
        room = min(ask.max_tokens or context, context // 8)
        tokens = self.renderer.tokens(chat, context, room, repairs)
        if use.tools:
            self._format.check_calls()
        grammar = None
        if not chat.continues:
            strict = self._config.strict_tools and not loose
            repairs += ["set --strict-tools aside: a tool's schema cannot be enforced"] * loose
            grammar = _checked(self._format.grammar(tokens, use, ask.shape, strict_tools=strict))
        budget = (
            self._config.thinking_budget if ask.thinking_budget is None else ask.thinking_budget
        )
        return [
            Order(
                replace(request, thinking_budget=None if budget is None or budget < 0 else budget),
                self._format.parser(
                    tokens,
                    use,
                    stops=ask.stops,
                    continues=chat.continues,
                    stream_arguments=ask.streams_calls and self._streams_calls,
                ),
                one_call=not use.parallel,
                repairs=repairs,
            )
            for request in self._requests(ask, tokens, grammar, context)
        ]

    def _raw_orders(self, ask: Ask, raw: Raw, context: int) -> list[Order]:
        if len(raw.prompts) * ask.n > MAX_CHOICES:
            raise InputError(f"the prompts times n must be at most {MAX_CHOICES}")
        grammar = _checked(self._format.raw_grammar(ask.shape))
        orders = []
        for prompt in raw.prompts:
            halt.check()
            if isinstance(prompt, str):
                self.renderer.check_size([(prompt, True)], context)
            tokens = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            check_tokens(len(tokens), context)
            requests = self._requests(ask, tokens, grammar, context)
            echo = self._spelled(prompt) if raw.echo else ""
            orders += [Order(each, self._format.raw_parser(ask.stops), echo) for each in requests]
        return orders

    def _spelled(self, prompt: str | Sequence[int]) -> str:
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)

    def _requests(
        self, ask: Ask, tokens: Sequence[int], grammar: str | None, context: int
    ) -> list[Request]:
        if not tokens:
            raise InputError("the prompt is empty")
        sampling = with_seed(with_defaults(ask.sampling, self.tokenizer.defaults))
        seeds = [((sampling.seed or 0) + i * _SEED_STEP) % 2**SEED_BITS for i in range(ask.n)]
        request = Request(
            tokens=tokens,
            max_new=context if ask.max_tokens is None else min(ask.max_tokens, context),
            loop_break=ask.loop_break,
            grammar=grammar,
            logprobs=ask.logprobs,
            ignore_eos=ask.ignore_eos and grammar is None,
        )
        return [replace(request, sampling=replace(sampling, seed=seed)) for seed in seeds]


def _with_note(chat: Chat, loop: Loop, note: str) -> Chat:
    messages = list(chat.messages)
    messages[loop.result] = breaker.with_note(messages[loop.result], note)
    return replace(chat, messages=messages)


def _checked(grammar: str | None) -> str | None:
    if grammar is not None and len(grammar) > _MAX_SCHEMAS_CHARACTERS:
        raise InputError(f"schemas to enforce exceed {_MAX_SCHEMAS_CHARACTERS} characters")
    return grammar
