"""Repairs arguments that break their schema in a way that has only one meaning."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from callwright.toolcalls.json_text import read_json
from callwright.toolcalls.schema.document import Schema
from callwright.toolcalls.schema.validation import is_blank
from callwright.toolcalls.schema.variants import Variant, Variants


class Repaired(NamedTuple):
    value: Any
    left_out: list[str]  # the paths of optional members that were blank
    unquoted: list[str]  # the paths of values that were written inside a string


class ArgumentRepair:
    """A value that fits its schema is never changed, so a string may still be "" or "null"."""

    def __init__(self, schema: Schema, *, drops_blanks: bool, unquotes_scalars: bool) -> None:
        self._schema, self._variants = schema, Variants(schema, checks_overlap=False)
        self._drops_blanks, self._unquotes_scalars = drops_blanks, unquotes_scalars

    def of(self, arguments: dict[str, Any]) -> Repaired:
        with contextlib.suppress(RecursionError, TimeoutError), self._schema.time_limited():
            return self._value(arguments, [self._schema.root], "$")
        return Repaired(arguments, [], [])

    def _value(self, value: Any, schemas: Sequence[Any], path: str) -> Repaired:
        """Among a union's variants, the first that the repaired value fits is chosen."""
        unchanged = Repaired(value, [], [])
        if self._schema.fits(value, schemas):
            return unchanged
        variants = self._variants.of(schemas)
        if isinstance(value, str):
            return self._unquoted(value, schemas, variants, path) or unchanged
        if not isinstance(value, dict | list):
            return unchanged
        kind = "object" if isinstance(value, dict) else "array"
        repair = self._object if isinstance(value, dict) else self._array
        options = [repair(value, one, path) for one in variants if kind in one.types]
        fitting = (one for one in options if self._schema.fits(one.value, schemas))
        return next(fitting, options[0] if len(options) == 1 else unchanged)

    def _object(self, value: Any, variant: Variant, path: str) -> Repaired:
        result = Repaired({}, [], [])
        for name, member in value.items():
            schemas, place = variant.member(name), f"{path}.{name}"
            is_optional = self._drops_blanks and name not in variant.required
            if is_optional and is_blank(member) and not self._schema.fits(member, schemas):
                result.left_out.append(place)
            else:
                result.value[name] = _merge(result, self._value(member, schemas, place))
        return result

    def _array(self, value: Any, variant: Variant, path: str) -> Repaired:
        result = Repaired([], [], [])
        for index, item in enumerate(value):
            repaired = self._value(item, variant.item(index), f"{path}[{index}]")
            result.value.append(_merge(result, repaired))
        return result

    def _unquoted(
        self, text: str, schemas: Sequence[Any], variants: Sequence[Variant], path: str
    ) -> Repaired | None:
        try:
            inner, _ = read_json(text)
        except ValueError:
            return None
        repaired = self._value(inner, schemas, path)
        if isinstance(repaired.value, dict | list):
            kind = "object" if isinstance(repaired.value, dict) else "array"
            is_meant = any(kind in variant.types for variant in variants)
        else:
            is_meant = self._unquotes_scalars and self._schema.fits(repaired.value, schemas)
        return repaired._replace(unquoted=[path, *repaired.unquoted]) if is_meant else None


def _merge(whole: Repaired, part: Repaired) -> Any:
    whole.left_out.extend(part.left_out)
    whole.unquoted.extend(part.unquoted)
    return part.value
