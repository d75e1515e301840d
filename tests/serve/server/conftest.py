"""Servers as `callwright serve` makes them, around the shared engine. A test may break its own."""

import contextlib
import logging
import threading
from types import SimpleNamespace

import pytest

from callwright.serve.api.common import handler
from callwright.serve.api.service import Service
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.offload import Abandoned, yield_point
from callwright.serve.options import ServerOptions
from callwright.serve.prompts import PromptBuilder
from callwright.serve.server import HttpServer


@pytest.fixture
def engine(async_engine):
    yield async_engine.engine
    assert async_engine.engine.is_idle
    assert async_engine.engine.scheduler.used_pages == 0


@pytest.fixture(scope="session")
def prompts(async_engine):
    return PromptBuilder(async_engine.engine.checkpoint)


@pytest.fixture
def start(engine, prompts, caplog):
    caplog.set_level(logging.INFO, "callwright")
    with contextlib.ExitStack() as stack:

        def started(stall_seconds=None, reader_seconds=60, **options):
            async_engine = AsyncEngine(engine, stall_seconds)
            stack.callback(async_engine.stop)
            server = HttpServer(options := ServerOptions(port=0, **options))
            stack.callback(server.close)
            server.app.state.service = Service(
                async_engine, prompts, 0, reader_seconds=reader_seconds, options=options
            )
            return server

        yield started


@pytest.fixture
def held(monkeypatch):
    """The preparation of a body with `is_held` goes on until it is released or abandoned."""
    held = SimpleNamespace(begun=[], abandoned=[], released=threading.Event())
    parse_body = handler.parse_body

    def parse_slowly(*arguments):
        if (fields := parse_body(*arguments)).pop("is_held", False):
            held.begun.append(fields)
            try:
                while not held.released.wait(0.005):
                    yield_point()
            except Abandoned:
                held.abandoned.append(fields)
                raise
        return fields

    monkeypatch.setattr(handler, "parse_body", parse_slowly)
    yield held
    held.released.set()


@pytest.fixture
def url(start):
    return start().url
