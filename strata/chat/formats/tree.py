"""MiniMax M3's elements: each is named after its key, or `item`, and holds text or more of them."""

from collections.abc import Callable

import strata.chat.formats.schemas as schemas
from strata.chat.ask import Json, Tool
from strata.chat.formats.literals import MAX_DEPTH
from strata.chat.formats.scanner import Broken, Sink, Wait
from strata.chat.formats.syntax import Syntax, filled, to_json, to_text
from strata.chat.lark import Lark
from strata.families import Family, Tags

_ITEM = "item"
_FREE_KEY = "value"


class Tree(Syntax):
    @classmethod
    def grammar(cls, family: Family, tool: Tool, lark: Lark) -> str:
        tags = family.tags
        assert tags
        by_key: dict[str, Callable[[Json], str]] = {}

        def element(key: str | None, schema: Json) -> str:
            name = key or _FREE_KEY  # a grammar cannot ask for the same free name twice
            end = tags.end.replace("$key", name)

            def spell(branch: Json, kind: str) -> str:
                if kind == "string":
                    return schemas.raw_text(branch, lark, end)
                if kind == "array":
                    inside = schemas.items(branch, lark, lambda each: element(_ITEM, each), "")
                else:
                    inside = schemas.members(branch, tool.schema, lark, element, "", most_free=1)
                return f"{inside} {lark.exactly(end)}"

            values = schemas.Values(tool, lark, spell, after_scalar=lark.exactly(end))
            return f"{lark.form(tags.key, key=name)} {by_key.setdefault(name, values)(schema)}"

        return schemas.members(tool.schema, tool.schema, lark, element, "", most_free=1)

    @classmethod
    def spell(cls, family: Family, arguments: Json) -> str:
        tags = family.tags
        assert tags

        def inside(value: object) -> str:
            if not isinstance(value, dict | list):
                return "" if value is None else to_text(value)
            pairs = value.items() if isinstance(value, dict) else [(_ITEM, each) for each in value]
            return "".join(
                filled(tags.key, key=key) + inside(each) + filled(tags.end, key=key)
                for key, each in pairs
            )

        return inside(arguments)

    @property
    def _tags(self) -> Tags:
        assert self.family.tags
        return self.family.tags

    def arguments(self) -> Wait[None]:
        return self._children(self.draft.schema, self.family.tail, is_list=False, depth=0)

    def _children(self, schema: object, end: str, is_list: bool, depth: int) -> Wait[None]:
        scan, draft, seen = self.scan, self.draft, set[str]()
        draft.write("[" if is_list else "{")
        while not (yield from scan.passes(end)):
            fields = yield from scan.match(f" {self._tags.key}")
            if not fields or (key := fields["key"]).startswith("/") or depth > MAX_DEPTH:
                raise Broken
            if key in seen and not is_list:
                raise Broken
            draft.write((", " if seen else "") + ("" if is_list else f"{to_json(key)}: "))
            seen.add(key)
            inner = schemas.child(schema, draft.schema, None if is_list else key)
            yield from self._element(key, inner, depth + 1)
        draft.write("]" if is_list else "}")

    def _element(self, key: str, schema: object, depth: int) -> Wait[None]:
        scan, draft = self.scan, self.draft
        opening, end = (form.replace("$key", key) for form in (self._tags.key, self._tags.end))
        types = schemas.types(schema, draft.schema)
        if types == {"string"}:
            draft.write('"')
            yield from self._text(opening, end, draft.write_text)
            draft.write('"')
        elif (yield from scan.sees(end)) and not types & {"array", "object"}:
            yield from scan.passes(end)
            # Null and the empty string are written alike, so the schema decides.
            draft.write("null" if types and "string" not in types else '""')
        elif (yield from scan.sees(self._tags.key)):
            has_items = yield from scan.sees(self._tags.key.replace("$key", _ITEM), end)
            is_list = has_items and ("array" in types or "object" not in types)
            yield from self._children(schema, end, is_list, depth)
        else:
            parts: list[str] = []
            yield from self._text(opening, end, parts.append)
            types = schemas.types(schema, draft.schema, text := "".join(parts))
            draft.write(to_json(schemas.typed(text, types, draft.repairs)))

    def _text(self, opening: str, end: str, sink: Sink) -> Wait[None]:
        """Up to the closing tag that matches, and that another tag follows."""
        shown = 0
        while (yield from self.scan.until((opening, end), sink)):
            if (yield from self.scan.take(opening)):
                shown += 1
                sink(opening)
                continue
            yield from self.scan.take(end)
            if not shown and (yield from self.scan.sees(self._tags.key)):
                return
            shown = max(shown - 1, 0)
            sink(end)
        raise Broken
