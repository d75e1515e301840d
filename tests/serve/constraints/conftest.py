import functools

import pytest

from callwright.toolcalls import DIALECTS
from tests.checkpoints import write_tokenizer
from tests.serve.constraints.rig import TEMPLATE, Rig


@pytest.fixture(scope="session")
def rigs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder, TEMPLATE)
    return functools.cache(lambda dialect: Rig(folder, DIALECTS.get(dialect, dialect)))


@pytest.fixture(params=DIALECTS)
def rig(rigs, request):
    return rigs(request.param)


@pytest.fixture
def xml(rigs):
    return rigs("qwen_xml")
