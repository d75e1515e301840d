"""Recent responses, in memory, for `previous_response_id` and retrieval."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from callwright.serve.api.wire import Json, dump

MAX_STORED_BYTES = 256 << 20


class Stored(NamedTuple):
    response: Json
    items: list[Json]
    """The whole conversation through this response, so that it outlives those before it."""


class ResponseStore:
    """The least recently used go first. Entries are kept as text, whose size is known."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._room = max_bytes
        self._entries: OrderedDict[str, tuple[str, list[str]]] = OrderedDict()
        self._response_of_item: dict[str, str] = {}
        self._lock = threading.RLock()

    def put(self, response: Json, earlier_items: Sequence[Json]) -> None:
        text, item_ids = dump([response, earlier_items]), [one["id"] for one in response["output"]]
        with self._lock:
            self._entries[response["id"]] = text, item_ids
            self._response_of_item |= dict.fromkeys(item_ids, response["id"])
            self._room -= len(text)
            while self._room < 0:
                self.delete(next(iter(self._entries)))

    def get(self, response_id: str) -> Stored | None:
        with self._lock:
            if (entry := self._entries.get(response_id)) is None:
                return None
            self._entries.move_to_end(response_id)
        response, earlier_items = json.loads(entry[0])
        return Stored(response, earlier_items + response["output"])

    def output_item(self, item_id: str) -> Json | None:
        stored = self.get(self._response_of_item.get(item_id, ""))
        output = stored.response["output"] if stored else []
        return next((item for item in output if item["id"] == item_id), None)

    def delete(self, response_id: str) -> bool:
        with self._lock:
            text, item_ids = self._entries.pop(response_id, ("", []))
            self._room += len(text)
            for item_id in item_ids:
                del self._response_of_item[item_id]
        return bool(text)
