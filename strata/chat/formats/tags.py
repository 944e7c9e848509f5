"""Arguments as bare text between tags: Qwen's XML, GLM, Seed-OSS, MiniMax, DeepSeek's DSML.

Nothing is escaped, so a value may hold any marker. What follows a marker decides whether it is one:

- A closing tag ends a value only if a new argument's tag or the call's end follows, and no further
  closing tag follows that end before the next call. The tag of an earlier argument is text. The
  same argument twice in a row makes no call.
- A value may show whole calls. One that shows a call's beginning and never its end makes no call:
  it reads the same as a turn that ended inside the value.
- A tag inside a value starts the next argument only if that is declared and given nowhere else, no
  closing tag in the value answers it, and it is required, or its text is of another type than
  string, or the value before it is a single line.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import strata.chat.formats.schemas as schemas
from strata.chat.ask import Json, Tool
from strata.chat.formats.scanner import Broken, Fields, Scanner, Wait
from strata.chat.formats.syntax import Draft, Syntax, filled, to_json, to_text
from strata.chat.lark import Lark, literal
from strata.families import Family

_MAY_BE_LITERAL = re.compile(r"[\[{0-9-]|true|false|null|True|False|None")
_LONGEST_WORD = len("false")
_CLOSED_ARGUMENT = "closed an argument that was left open"


class _Doubt(NamedTuple):
    """A key's tag inside a value: text, or else the next argument of a model that did not close."""

    start: int
    end: int
    fields: Fields


@dataclass
class _Value:
    fields: Fields
    parts: list[str] = field(default_factory=list)
    """What is not yet written."""
    length: int = 0
    """Of those parts."""
    first: str = ""
    """Its first characters that are not white space."""
    has_lines: bool = False
    is_open: bool = False
    """It is known to be a string, and its beginning is written."""
    doubts: list[_Doubt] = field(default_factory=list)


class Tagged(Syntax):
    def __init__(self, family: Family, scan: Scanner, draft: Draft) -> None:
        super().__init__(family, scan, draft)
        assert family.tags
        self._tags = family.tags
        self._key_form, self._tail = family.tags.key.lstrip(), family.tail.lstrip()
        self._gap = "\n" if family.tags.key.startswith("\n") else ""
        """What may stand before a tag. Where a closing tag is missing, it is not the value's."""
        self._keys: set[str] = set()
        self._written = 0
        self._waiting: list[_Value] = []
        """From the first value that has a doubt on, they wait for the end of the call."""
        self._shown = 0
        """How many calls that a value shows are open. Their markers are text."""

    @classmethod
    def grammar(cls, family: Family, tool: Tool, lark: Lark) -> str:
        tags = family.tags
        assert tags
        pad, end = literal(tags.pad) if tags.pad else "", tags.pad + tags.end
        shown = f"{family.heads[0].lstrip()}\n{tags.key}", f"{tags.end}\n{family.tail}"

        def argument(key: str | None, schema: Json) -> str:
            branches = schemas.branches(schema, tool.schema)
            texts = [each for each in branches if schemas.allows_text(each)]
            if not tags.types and (free := [each for each in texts if not schemas.choices(each)]):
                branches = texts = free[:1]  # which can spell the other branches' values too
            options = [
                f"{lark.form(tags.key, key=key, type=tags.types[:1])} {pad} "
                + schemas.raw_text(each, lark, end, shown)
                for each in texts
            ]
            if pad and any(map(schemas.is_any_text, texts)):
                # One line break for an empty value, or its closing tag would be taken for text.
                options.append(f"{lark.form(tags.key, key=key)} {pad} {lark.until(tags.end, '')}")
            options += [
                f"{lark.form(tags.key, key=key, type=tags.types[1:])} {pad} "
                f"({schemas.as_json(other, tool, lark)}) {lark.exactly(end)}"
                for each in branches
                if (tags.types or each not in texts or schemas.choices(each))
                and (other := schemas.without_text(each))
            ]
            return f"({' | '.join(options)})"

        return schemas.members(tool.schema, tool.schema, lark, argument, "")

    @classmethod
    def spell(cls, family: Family, arguments: Json) -> str:
        tags = family.tags
        assert tags
        parts = []
        for key, value in arguments.items():
            kind = schemas.KINDS[type(value)]
            word = kind if kind in tags.types else "".join(tags.types[kind != "string" :][:1])
            parts += [filled(tags.key, key=key, type=word), tags.pad, to_text(value)]
            parts += [tags.pad, tags.end]
        return "".join(parts)

    def read(self) -> Wait[None]:
        head = self.family.heads[0]
        if head.endswith(">") and (fields := (yield from self.scan.match(f" {head[:-1]}/>"))):
            self.draft.begin(fields["name"])
            self.draft.write("{}")
        else:
            yield from super().read()

    def arguments(self) -> Wait[None]:
        self.draft.write("{")
        yield from self.scan.space()
        fields = yield from self._key()
        if not fields and not (yield from self.scan.passes(self._tail)):
            raise Broken
        while fields:
            self._keys.add(fields["key"])
            value = _Value(fields)
            fields = yield from self._value(value)
            if self._waiting or value.doubts:
                self._waiting.append(value)
            else:
                self._write(value, "".join(value.parts))
        for value in self._waiting:
            self._settle(value)
        self.draft.write("}")

    def _key(self) -> Wait[Fields | None]:
        scan, form = self.scan, self._key_form
        if fields := (yield from scan.match(form)):
            if '"$key"' in form and fields["key"] not in self._declared:
                fields["key"] = fields["key"].replace("&quot;", '"').replace("&amp;", "&")
            return fields
        start = scan.at
        if (fields := (yield from scan.match(form[:-1]))) and fields["key"] in self._declared:
            return fields | {"repair": "read an argument whose tag lacked its end"}
        scan.seek(start)
        return None

    def _value(self, value: _Value) -> Wait[Fields | None]:
        """Read a value and what ends it. Returns the next key, or None after the call's tail."""
        scan, tags = self.scan, self._tags
        leads = tags.end[:-1], self._key_form.partition("$")[0], self._tail, self.family.lead
        markers = tuple({pad + lead: 0 for lead in leads for pad in ("", self._gap)})
        yield from scan.take(tags.pad)
        while (yield from scan.until(markers, lambda text: self._add(value, text))):
            start = scan.at
            yield from scan.take(tags.pad)
            if (yield from self._passes_shown_call()):
                pass
            elif self._shown:
                scan.seek(start)
                yield from scan.next()
            elif (ending := (yield from self._ending(value))) is not None:
                return ending or None
            else:
                scan.seek(start)
                yield from self._pass_text(value)
            self._add(value, scan.since(start))
        raise Broken

    def _passes_shown_call(self) -> Wait[bool]:
        scan, head = self.scan, self.family.heads[0].lstrip()
        if (yield from scan.match(f"{head} {self._key_form}")):
            self._shown += 1
        elif self._shown and (yield from scan.match(f"{self._tags.end} {self._tail}")) is not None:
            self._shown -= 1
        else:
            return bool((yield from scan.match(f"{head} {self._tail}")))
        return True

    def _ending(self, value: _Value) -> Wait[Fields | None]:
        """The next key if the value ends here, no fields if the call does too, and else None."""
        scan, end = self.scan, self._tags.end
        repairs = []
        if not (yield from scan.take(end)):
            if not (yield from scan.take(f"{end[:-1]}/>")):
                return {} if (yield from self._ends_unclosed()) else None
            repairs.append("read a misspelt closing tag")
        yield from scan.space()
        if fields := (yield from self._key()):
            if fields["key"] == value.fields["key"]:
                raise Broken  # given twice, or shown: either reading may be wrong
            if fields["key"] in self._keys:
                return None
        else:
            if not (yield from scan.passes(self._tail)):
                if not (yield from scan.sees(self.family.closer)):
                    return None
                repairs.append("closed a call that was left open")
            if (yield from self._closes_again()):
                return None
        self.draft.repairs += repairs
        return fields or {}

    def _closes_again(self) -> Wait[bool]:
        """Whether a value's closing tag follows before another call: then this was no end."""
        scan, start = self.scan, self.scan.at
        yield from scan.until((self._tags.end, self.family.lead), len)
        found = yield from scan.take(self._tags.end)
        scan.seek(start)
        return found

    def _ends_unclosed(self) -> Wait[bool]:
        """Whether the call's tail is next, and then the end of the turn or another call."""
        scan, family = self.scan, self.family
        yield from scan.take("" if self._tags.pad else self._gap)  # a pad is already passed
        if not (yield from scan.take(self._tail)):
            return False
        start = scan.at
        yield from scan.passes(family.closer)
        if not (yield from scan.sees_normal_end()):
            yield from scan.passes(family.opener)
            head = family.heads[0]
            if not (yield from scan.sees(f"{head} {self._key_form}", f"{head} {self._tail}")):
                return False
        scan.seek(start)
        self.draft.repairs.append(_CLOSED_ARGUMENT)
        return True

    def _pass_text(self, value: _Value) -> Wait[None]:
        """Pass a marker that does not end the value, or its first character."""
        scan, start, pad = self.scan, self.scan.at, self._tags.pad
        if (yield from scan.take(self._tags.end)):
            value.doubts.clear()  # it closes the tag that was shown
            return
        starts_line = (yield from scan.take(self._gap)) or not pad
        if (fields := (yield from self._key())) and fields["key"] not in self._keys:
            key = fields["key"]
            if key in self._declared and (starts_line or key in self._required):
                value.doubts.append(_Doubt(value.length, value.length + scan.at - start, fields))
        else:
            scan.seek(start)
            yield from scan.next()

    def _add(self, value: _Value, text: str) -> None:
        value.parts.append(text)
        value.length += len(text)
        if len(value.first) < _LONGEST_WORD:
            value.first = (value.first + text).lstrip()
        if self._waiting or value.doubts:
            return
        if not value.is_open:
            is_word = len(value.first) < _LONGEST_WORD or _MAY_BE_LITERAL.match(value.first)
            if is_word and self._types(value.fields) != {"string"}:
                return
            self._write_key(value.fields)
            self.draft.write('"')
        self.draft.write_text(text := "".join(value.parts))
        value.has_lines |= "\n" in text
        value.parts, value.length, value.is_open = [], 0, True

    def _settle(self, value: _Value) -> None:
        """Write a value that waited, split where a doubt proves to be the next argument."""
        text, start, pad = "".join(value.parts), 0, self._tags.pad
        ends = [*(doubt.start for doubt in value.doubts), len(text)][1:]
        checked = 0
        for doubt, end in zip(value.doubts, ends, strict=True):
            key, rest = doubt.fields["key"], text[doubt.end : end]
            value.has_lines |= "\n" in text[checked : doubt.start]
            checked = doubt.start
            fits = not isinstance(schemas.typed(rest, self._types(doubt.fields), []), str)
            if key not in self._keys and (key in self._required or fits or not value.has_lines):
                self._write(value, text[start : doubt.start])
                self._keys.add(key)
                self.draft.repairs.append(_CLOSED_ARGUMENT)
                value = _Value(doubt.fields)
                checked = start = doubt.end + (len(pad) if text.startswith(pad, doubt.end) else 0)
        self._write(value, text[start:])

    def _write(self, value: _Value, text: str) -> None:
        if not value.is_open:
            self._write_key(value.fields)
            typed = schemas.typed(text, self._types(value.fields, text), self.draft.repairs)
            self.draft.write(to_json(typed))
        else:
            self.draft.write_text(text)
            self.draft.write('"')

    def _write_key(self, fields: Fields) -> None:
        self.draft.write(f"{', ' if self._written else ''}{to_json(fields['key'])}: ")
        self._written += 1
        if "repair" in fields:
            self.draft.repairs.append(fields["repair"])

    def _types(self, fields: Fields, text: str | None = None) -> set[str]:
        if "type" in fields:
            return {"string"} if fields["type"] == self._tags.types[0] else set()
        return schemas.types(self._declared.get(fields["key"]), self.draft.schema, text)

    @property
    def _declared(self) -> Json:
        return schemas.properties(self.draft.schema, self.draft.schema)

    @property
    def _required(self) -> list[object]:
        return schemas.required(self.draft.schema, self.draft.schema)
