import httpx
import pytest

from callwright.sampling import SamplingParams
from tests.scripted import wanting
from tests.servers import client_for


@pytest.fixture
def engine(async_engine):
    return async_engine.engine


@pytest.fixture
def url(serve):
    return serve()


@pytest.fixture
def client(url):
    return client_for(url)


@pytest.fixture(scope="session")
def http(serve):
    with httpx.Client(base_url=serve(), timeout=120) as client:
        yield client


@pytest.fixture
def script(engine, monkeypatch):
    """Makes the model want to write a text, and then to stop."""

    def say(text):
        sampling = SamplingParams(processors=wanting(engine.tokenizer, text))
        monkeypatch.setattr(engine, "default_sampling", sampling)

    return say
