"""A kernel as the registry hands it out: a function, and what its callers must know about it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

_Kernel = TypeVar("_Kernel", bound="Kernel")


@dataclasses.dataclass(frozen=True)
class Kernel:
    implementation: str
    """The name of its back end."""
    reason: str
    """Why it was chosen."""
    run: Callable[..., Any]


def with_options(kernel: _Kernel, **options: Any) -> _Kernel:
    """The same kernel, always called with these keyword arguments."""
    functions = {name: one for name, one in vars(kernel).items() if callable(one)}
    bound: Any = {name: functools.partial(one, **options) for name, one in functions.items()}
    return dataclasses.replace(kernel, **bound)
