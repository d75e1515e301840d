import pytest

from tests.backends import BACKENDS, kernels_under_test


@pytest.fixture(params=BACKENDS)
def kernels(request, capsys):
    yield kernels_under_test(request.param, request.config, strict=True)
    assert "RACE DETECTED" not in capsys.readouterr().out  # the interpreters only print it
