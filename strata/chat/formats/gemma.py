"""Gemma 4's objects: keys are bare, and strings stand unescaped between two quote tokens."""

import re
from collections.abc import Callable

import strata.chat.formats.schemas as schemas
from strata.chat.ask import Json, Tool
from strata.chat.formats.literals import Literals
from strata.chat.formats.scanner import Broken, Scanner, Sink, Wait
from strata.chat.formats.syntax import Draft, Syntax, to_json
from strata.chat.lark import Lark, literal
from strata.families import Family

_BARE_KEY = re.compile(r"[^:{}\[\],<\n\"']*")


class Gemma(Syntax):
    @classmethod
    def grammar(cls, family: Family, tool: Tool, lark: Lark) -> str:
        quote = lark.form(family.quote)

        def member(key: str | None, schema: Json) -> str:
            return f"{literal(f'{key}:') if key else '/[A-Za-z0-9_.-]+:/'} {value(schema)}"

        def spell(schema: Json, kind: str) -> str:
            if kind == "string":
                return f"{quote} {schemas.raw_text(schema, lark, family.quote)}"
            if kind == "array":
                items = schemas.items(schema, lark, value, '","')
                return f'"[" {items} "]"'
            # The template sorts the keys, in the tools' declarations too.
            members = schemas.members(schema, tool.schema, lark, member, '","', sort=True)
            return f'"{{" {members} "}}"'

        value: Callable[[Json], str] = schemas.Values(tool, lark, spell)
        return spell(tool.schema, "object")

    @classmethod
    def spell(cls, family: Family, arguments: Json) -> str:
        def spelled(value: object) -> str:
            if isinstance(value, dict):
                return f"{{{','.join(f'{key}:{spelled(value[key])}' for key in sorted(value))}}}"
            if isinstance(value, list):
                return f"[{','.join(map(spelled, value))}]"
            return family.quote + value + family.quote if isinstance(value, str) else to_json(value)

        return spelled(arguments)

    def arguments(self) -> Wait[None]:
        if not (yield from self.scan.passes("{")):
            raise Broken
        yield from _Objects(self.family, self.scan, self.draft).members("}", 0, self.is_over)


class _Objects(Literals):
    def __init__(self, family: Family, scan: Scanner, draft: Draft) -> None:
        super().__init__(scan, draft.write, draft.repairs)
        self._family = family

    def key(self, depth: int) -> Wait[str]:
        if not (key := (yield from self.scan.span(_BARE_KEY)).strip()):
            return (yield from super().key(depth))
        if not (yield from self.scan.take(":")):
            raise Broken
        return key

    def quote(self) -> Wait[str]:
        if (yield from self.scan.take(self._family.quote)):
            return self._family.quote
        return (yield from super().quote())

    def string(self, quote: str, sink: Sink, depth: int) -> Wait[None]:
        scan, family = self.scan, self._family
        if quote != family.quote:
            return (yield from super().string(quote, sink, depth))
        shown = 0  # calls that the string shows, whose quotes are text
        while (yield from scan.until((quote, family.opener, family.closer), sink)):
            start = scan.at
            if (yield from scan.passes(f"{family.opener}{family.heads[0]}{{")):
                shown += 1
            elif (yield from scan.take(family.closer)):
                shown = max(shown - 1, 0)
            elif not (yield from scan.take(quote)):
                yield from scan.next()
            elif not shown and (yield from self._follows_string(depth)):
                return None
            sink(scan.since(start))
        raise Broken

    def _follows_string(self, depth: int) -> Wait[bool]:
        """A quote token ends a string only before the next key or the end of the object."""
        scan, closer = self.scan, self._family.closer
        if depth > 1:
            return (yield from scan.sees(",", "}", "]", ":"))
        if (yield from scan.sees(", $key:", f"}} {closer}", f", }} {closer}")):
            return True
        if (yield from scan.sees(f"$name:{self._family.quote}")):
            raise Broken  # the next argument, with no comma before it
        start = scan.at
        yield from scan.passes("}", closer)
        ends = yield from scan.sees_end()
        scan.seek(start)
        return ends
