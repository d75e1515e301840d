"""Keeps recent responses in memory, for `previous_response_id` and retrieval."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from callwright.serve.api.common.wire import Json, dump

MAX_STORED_BYTES = 256 << 20
NOT_STORED = "is not stored: it was never made, had store false, or has been deleted or evicted"


class StoredResponse(NamedTuple):
    response: Json
    items: list[Json]  # the whole conversation, so that evicting earlier responses loses nothing


class _Entry(NamedTuple):
    response: str
    earlier_items: str
    output: dict[str, str]  # by item id, so that resolving a reference parses only that item

    @property
    def size(self) -> int:
        return len(self.response) + len(self.earlier_items) + sum(map(len, self.output.values()))


class ResponseStore:
    """An LRU cache bounded in bytes. Entries are kept as JSON text, so their size is known."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._free_bytes = max_bytes
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._response_of_item: dict[str, str] = {}
        self._lock = threading.RLock()

    def put(self, response: Json, earlier_items: Sequence[Json]) -> None:
        output = {item["id"]: dump(item) for item in response["output"]}
        entry = _Entry(dump(response | {"output": []}), dump(earlier_items), output)
        with self._lock:
            self._entries[response["id"]] = entry
            self._response_of_item |= dict.fromkeys(output, response["id"])
            self._free_bytes -= entry.size
            while self._free_bytes < 0:
                self.delete(next(iter(self._entries)))

    def get(self, response_id: str) -> StoredResponse | None:
        if (entry := self._touch(response_id)) is None:
            return None
        output = list(map(json.loads, entry.output.values()))
        response = json.loads(entry.response) | {"output": output}
        return StoredResponse(response, json.loads(entry.earlier_items) + output)

    def output_item(self, item_id: str) -> Json | None:
        entry = self._touch(self._response_of_item.get(item_id, ""))
        return json.loads(entry.output[item_id]) if entry else None

    def delete(self, response_id: str) -> bool:
        with self._lock:
            if (entry := self._entries.pop(response_id, None)) is None:
                return False
            self._free_bytes += entry.size
            for item_id in entry.output:
                del self._response_of_item[item_id]
        return True

    def _touch(self, response_id: str) -> _Entry | None:
        with self._lock:
            if response_id in self._entries:
                self._entries.move_to_end(response_id)
            return self._entries.get(response_id)
