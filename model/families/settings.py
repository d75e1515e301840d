"""Typed access to config.json, with errors that name the setting."""

from collections.abc import Mapping
from typing import Any, NoReturn

from callwright.model.errors import CheckpointError

_LONGEST_AXIS = 1 << 22


class Settings:
    """A null means the default, as it does to transformers. With no default, a key is required."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def keys(self) -> list[str]:
        return list(self._values)

    def value(self, key: str) -> Any:
        return self._values.get(key)

    def text(self, key: str, default: str) -> str:
        value = self._values.get(key, default)
        return value if isinstance(value, str) else self.refuse(key, "text")

    def texts(self, key: str) -> list[str]:
        values = self.items(key)
        is_texts = all(isinstance(value, str) for value in values)
        return values if is_texts else self.refuse(key, "a list of names")

    def sides(self, key: str) -> tuple[int, int] | None:
        if not (sides := self.counts(key)):
            return None
        return sides if len(sides) == 2 and all(sides) else self.refuse(key, "two positive numbers")

    def group_size(self) -> int | None:
        """Return None if one group spans a whole row."""
        return None if self.value("group_size") == -1 else self.count("group_size", 128)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        # A `Split` allocates an index for each entry of an axis, so a huge size is refused.
        if key.endswith(("_size", "_dim", "_heads")) and value > _LONGEST_AXIS:
            self.refuse(key, f"at most {_LONGEST_AXIS}")
        return int(value) if value.is_integer() else self.refuse(key, "a whole number")

    def number(self, key: str, default: float | None = None) -> float:
        value = self._values.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            self.refuse(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._values.get(key, default)
        return value if isinstance(value, bool) else self.refuse(key, "true or false")

    def items(self, key: str) -> list[Any]:
        value = self._values.get(key, [])
        return value if isinstance(value, list) else self.refuse(key, "a list")

    def counts(self, key: str) -> tuple[int, ...]:
        values = self.items(key)
        is_counts = all(map(_is_whole, values))
        return tuple(map(int, values)) if is_counts else self.refuse(key, "a list of whole numbers")

    def token(self, key: str) -> int:
        """Read a token id. If the setting is a list, take its first id."""
        value: Any = self._values.get(key)
        value = value[0] if isinstance(value, list) and value else value
        return int(value) if _is_whole(value) else self.refuse(key, "a token id")

    def with_default(self, key: str, value: Any) -> "Settings":
        return Settings({key: value} | self._values)

    def overlaid(self, other: "Settings") -> "Settings":
        return Settings(self._values | other._values)

    def with_value(self, key: str, value: Any) -> "Settings":
        return Settings(self._values | {key: value})

    def choice(self, key: str, *supported: Any) -> Any:
        """The first supported value is the default."""
        value = self._values.get(key, supported[0])
        return value if value in supported else self.refuse(key, " or ".join(map(repr, supported)))

    def section(self, key: str) -> "Settings":
        value = self._values.get(key, {})
        return Settings(value) if isinstance(value, dict) else self.refuse(key, "an object")

    def refuse(self, key: str, wanted: str) -> NoReturn:
        found = f"is {self._values[key]!r}" if key in self else "is missing"
        raise CheckpointError(f"config.json: {key} {found}, and must be {wanted}")


def _is_whole(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value % 1 == 0
