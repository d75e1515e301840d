"""The error for a request that cannot be served, and the checks of a value's type that raise it."""

import operator
from typing import Any

import numpy as np


class RequestError(ValueError):
    """The request is at fault. `param` names its field and `code` is for programs."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def wrong_type(param: str, expected: str, value: object) -> RequestError:
    return RequestError(f"{param} must be {expected}, not {type(value).__name__}", param=param)


def as_float(param: str, value: Any) -> float:
    """From a Python, NumPy or JAX scalar."""
    if not hasattr(value, "__float__") or isinstance(value, str) or np.ndim(value):
        raise wrong_type(param, "a number", value)
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise wrong_type(param, "a real number of ordinary size", value) from None


def as_int(param: str, value: Any) -> int:
    """From a Python, NumPy or JAX scalar. A float will do if it is whole."""
    try:
        return operator.index(value)
    except TypeError:
        if isinstance(value, float | np.floating) and value.is_integer():
            return int(value)
        raise wrong_type(param, "an integer", value) from None


def as_ints(param: str, values: Any) -> list[int]:
    """From a sequence, or a NumPy or JAX array."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes) or not hasattr(values, "__iter__"):
        raise wrong_type(param, "a sequence of token ids", values)
    if type(values) is list and set(map(type, values)) <= {int}:
        return values  # a long prompt is not copied for each of its choices
    return [as_int(param, one) for one in values]
