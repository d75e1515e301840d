"""Servers as `callwright serve` makes them, around the shared engine. A test may break its own."""

import contextlib
import logging

import pytest

from callwright.serve.api.service import Service
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.options import ServerOptions
from callwright.serve.prompts import PromptBuilder
from callwright.serve.server import HttpServer


@pytest.fixture
def engine(async_engine):
    yield async_engine.engine
    assert async_engine.engine.is_idle
    assert async_engine.engine.scheduler.blocks.free_count == async_engine.engine.limits.page_count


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
            server = HttpServer(ServerOptions(port=0, **options))
            stack.callback(server.close)
            server.app.state.service = Service(
                async_engine, prompts, 0, reader_seconds=reader_seconds
            )
            return server

        yield started


@pytest.fixture
def url(start):
    return start().url
