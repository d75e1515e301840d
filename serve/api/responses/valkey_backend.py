"""Stored responses in Valkey or Redis, where every replica finds them.

Format 1: `callwright:1:response:CLIENT:ID` is a list of the response, the earlier items, and then
each output item's key and the item. `callwright:1:item:CLIENT:ID` is one output item.
"""

import contextlib
import itertools
import logging
import math
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

import valkey
from valkey.backoff import NoBackoff
from valkey.retry import Retry

from callwright.serve.api.responses.store import Entry
from callwright.serve.errors import StoreDownError
from callwright.serve.offload import blocking_call
from callwright.serve.startup_errors import StartupError

_RESPONSE, _ITEM = "callwright:1:response:", "callwright:1:item:"
_TIMEOUT_SECONDS = 2
_PAUSE_SECONDS = 1  # after a timeout, requests fail at once for this long, and do not pile up

logger = logging.getLogger(__name__)


class ValkeyBackend:
    def __init__(self, url: str, days: float) -> None:
        """It does not connect yet, so a server starts while its store is down."""
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT_SECONDS)
        # After a failover, an open connection leads to the old primary. A retry makes a new one.
        demoted: Any = [valkey.ReadOnlyError]
        retries = {"retry": Retry(NoBackoff(), 1, tuple(demoted)), "retry_on_error": demoted}
        try:
            self._client: Any = valkey.Valkey.from_url(
                url, decode_responses=True, **timeouts, **retries
            )
            self._client.connection_pool.make_connection()  # which checks the URL's options
            parts = urllib.parse.urlsplit(url)
            if "@" in parts.query + parts.fragment + parts.path or not (
                parts.hostname or parts.path
            ):
                raise ValueError  # the client would take it for localhost
        except (TypeError, ValueError):  # their messages could quote a password
            raise StartupError(
                "--response-store must be a URL like redis://:PASSWORD@HOST:6379, or rediss://... "
                "for TLS, with the password percent-encoded and only the client's own options"
            ) from None
        self._seconds, self._paused_until = math.ceil(days * 86_400), 0.0

    def check(self) -> None:
        with self._connected() as client:
            client.delete(_RESPONSE)  # a write that changes nothing, which a replica refuses

    def put(self, key: str, entry: Entry) -> None:
        parts = entry.response, entry.earlier_items, *itertools.chain(*entry.output.items())
        with self._connected() as client, client.pipeline() as transaction:
            transaction.rpush(_RESPONSE + key, *parts).expire(_RESPONSE + key, self._seconds)
            for item_key, item in entry.output.items():
                transaction.set(_ITEM + item_key, item, ex=self._seconds)
            transaction.execute()

    def get(self, key: str) -> Entry | None:
        with self._connected() as client:
            parts = client.lrange(_RESPONSE + key, 0, -1)
        output = dict(zip(parts[2::2], parts[3::2], strict=True))
        return Entry(parts[0], parts[1], output) if parts else None

    def get_item(self, key: str) -> str | None:
        with self._connected() as client:
            item: str | None = client.get(_ITEM + key)
        return item

    def delete(self, key: str) -> bool:
        with self._connected() as client:
            item_keys = client.lrange(_RESPONSE + key, 2, -1)[::2]
            return bool(client.delete(_RESPONSE + key, *(_ITEM + one for one in item_keys)))

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            with blocking_call():
                if time.monotonic() < self._paused_until:
                    raise StoreDownError("the response store is unavailable (TimeoutError)")
                yield self._client
        except valkey.ValkeyError as error:
            if isinstance(error, valkey.TimeoutError):
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
            logger.warning("The response store failed: %s", error)
            kind = type(error).__name__
            raise StoreDownError(f"the response store is unavailable ({kind})") from error
