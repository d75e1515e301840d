"""Keeps responses for `previous_response_id` and retrieval. By default they are in memory."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from callwright.serve.api.common.wire import Json, dump
from callwright.serve.errors import RequestError
from callwright.serve.options import ServerOptions

NOT_STORED = "is not stored: it was never made, had store false, or has been deleted or evicted"


class StoredResponse(NamedTuple):
    response: Json
    items: list[Json]  # the whole conversation, so that evicting earlier responses loses nothing


class Entry(NamedTuple):
    """As JSON text, so that its size is known."""

    response: str
    earlier_items: str
    output: dict[str, str]  # by item key, so that resolving a reference parses only that item

    @property
    def size(self) -> int:
        return len(self.response) + len(self.earlier_items) + sum(map(len, self.output.values()))


class StoreBackend(Protocol):
    """Any method may block, and may raise StoreDownError."""

    def check(self) -> None: ...

    def put(self, key: str, entry: Entry) -> None: ...

    def get(self, key: str) -> Entry | None: ...

    def get_item(self, key: str) -> str | None: ...

    def delete(self, key: str) -> bool: ...


class ResponseStore:
    """One client's responses. It cannot reach another's, even by their ids."""

    def __init__(self, backend: StoreBackend, client: str) -> None:
        self._backend, self._prefix = backend, f"{client}:"

    def check(self) -> None:
        self._backend.check()

    def put(self, response: Json, earlier_items: Sequence[Json]) -> None:
        output = {self._prefix + item["id"]: dump(item) for item in response["output"]}
        entry = Entry(dump(response | {"output": []}), dump(earlier_items), output)
        self._backend.put(self._prefix + response["id"], entry)

    def get(self, response_id: str) -> StoredResponse | None:
        if (entry := self._backend.get(self._prefix + response_id)) is None:
            return None
        output = list(map(json.loads, entry.output.values()))
        response = json.loads(entry.response) | {"output": output}
        return StoredResponse(response, json.loads(entry.earlier_items) + output)

    def output_item(self, item_id: str) -> Json | None:
        text = self._backend.get_item(self._prefix + item_id)
        return json.loads(text) if text else None

    def delete(self, response_id: str) -> bool:
        return self._backend.delete(self._prefix + response_id)


class MemoryBackend:
    """An LRU cache bounded in bytes."""

    def __init__(self, max_bytes: int = ServerOptions.response_store_mib << 20) -> None:
        self._max_bytes = self._free_bytes = max_bytes
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        self._entry_of_item: dict[str, str] = {}
        self._lock = threading.RLock()

    def check(self) -> None:
        """Memory is never down."""

    def put(self, key: str, entry: Entry) -> None:
        if entry.size > self._max_bytes:  # it would evict every other, and then itself
            raise RequestError("the conversation is larger than --response-store-mib")
        with self._lock:
            self._entries[key] = entry
            self._entry_of_item |= dict.fromkeys(entry.output, key)
            self._free_bytes -= entry.size
            while self._free_bytes < 0:
                self.delete(next(iter(self._entries)))

    def get(self, key: str) -> Entry | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def get_item(self, key: str) -> str | None:
        entry = self.get(self._entry_of_item.get(key, ""))
        return entry.output[key] if entry else None

    def delete(self, key: str) -> bool:
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return False
            self._free_bytes += entry.size
            for item_key in entry.output:
                del self._entry_of_item[item_key]
        return True
