import pytest

from tests.fixtures.templates import template_path
from tests.fixtures.tokenizer import write_tokenizer
from tests.serve.prompts.models import DIALECTS, OWN, Model


@pytest.fixture(scope="session", params=DIALECTS)
def model(request, tmp_path_factory):
    name = request.param
    if name in OWN:
        return Model(name, write_tokenizer(tmp_path_factory.mktemp(name)), template_path(name))
    if name == "granite":
        return Model(name, request.getfixturevalue("granite"), None)
    template = request.getfixturevalue("shared") / "qwen" / "templates" / f"{name}.jinja"
    return Model(name, request.getfixturevalue("qwen_tokenizer"), template)
