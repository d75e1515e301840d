"""Recent responses, in memory, for `previous_response_id` and retrieval."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from callwright.serve.api.common.wire import Json, dump

MAX_STORED_BYTES = 256 << 20


class Stored(NamedTuple):
    response: Json
    items: list[Json]
    """The whole conversation through this response, so that it outlives those before it."""


class _Entry(NamedTuple):
    response: str
    earlier_items: str
    output: dict[str, str]
    """By id, so that a reference to an item costs no more than that item."""

    @property
    def size(self) -> int:
        return len(self.response) + len(self.earlier_items) + sum(map(len, self.output.values()))


class ResponseStore:
    """The least recently used go first. Entries are kept as text, whose size is known."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._room = max_bytes
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._response_of_item: dict[str, str] = {}
        self._lock = threading.RLock()

    def put(self, response: Json, earlier_items: Sequence[Json]) -> None:
        output = {item["id"]: dump(item) for item in response["output"]}
        entry = _Entry(dump(response | {"output": []}), dump(earlier_items), output)
        with self._lock:
            self._entries[response["id"]] = entry
            self._response_of_item |= dict.fromkeys(output, response["id"])
            self._room -= entry.size
            while self._room < 0:
                self.delete(next(iter(self._entries)))

    def get(self, response_id: str) -> Stored | None:
        if (entry := self._use(response_id)) is None:
            return None
        output = list(map(json.loads, entry.output.values()))
        response = json.loads(entry.response) | {"output": output}
        return Stored(response, json.loads(entry.earlier_items) + output)

    def output_item(self, item_id: str) -> Json | None:
        entry = self._use(self._response_of_item.get(item_id, ""))
        return json.loads(entry.output[item_id]) if entry else None

    def delete(self, response_id: str) -> bool:
        with self._lock:
            if (entry := self._entries.pop(response_id, None)) is None:
                return False
            self._room += entry.size
            for item_id in entry.output:
                del self._response_of_item[item_id]
        return True

    def _use(self, response_id: str) -> _Entry | None:
        with self._lock:
            if response_id in self._entries:
                self._entries.move_to_end(response_id)
            return self._entries.get(response_id)
