"""Chooses which cases of a kernel test run in `make test`, since each one compiles a program."""

import itertools

import pytest

from tests.backends import BACKENDS


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def combinations(quick, *, kernels=BACKENDS, **axes):
    """Parametrize a test by every combination of a back end and the axes' values.

    `make test` runs `quick` of them on each back end, and `make test-slow` runs the others. The
    quick ones step along every axis at once, and each back end carries on where the last stopped.
    """
    axes, cases = {name: list(values) for name, values in axes.items()}, []
    for index, backend in enumerate(kernels):
        steps = range(index * quick, (index + 1) * quick)
        chosen = [tuple(axis[step % len(axis)] for axis in axes.values()) for step in steps]
        for values in itertools.product(*axes.values()):
            cases.append((pytest.param if values in chosen else slow)(backend, *values))
    return pytest.mark.parametrize(("kernels", *axes), cases, indirect=["kernels"])
