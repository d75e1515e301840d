"""Writes each block of a reply as a Responses output item, with the events that stream it."""

from collections.abc import Iterator

from callwright.serve.api.common.content import encode_reasoning
from callwright.serve.api.common.tools import ToolIdentity, custom_input
from callwright.serve.api.common.wire import Json, new_id, without_nulls
from callwright.serve.chat.blocks import Block, Change

# For each type of item: the prefixes of its id and of its events' types, and its text's field.
_TYPES = {
    "message": ("msg_", "response.output_text", "text"),
    "reasoning": ("rs_", "response.reasoning_text", "text"),
    "function_call": ("fc_", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "response.custom_tool_call_input", "input"),
    "tool_search_call": ("tsc_", None, "arguments"),
}
_TYPE_OF_KIND = {
    "text": "message",
    "reasoning": "reasoning",
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}


class OutputItem:
    def __init__(
        self, block: Block, tool: ToolIdentity | None, index: int, summarizes: bool
    ) -> None:
        """With `summarizes`, reasoning is also its own summary, which is all that Codex shows."""
        self._block, self._tool, self._index = block, tool, index
        self._type = _TYPE_OF_KIND[tool.kind if tool else block.kind]
        prefix, self._event_prefix, self._field = _TYPES[self._type]
        self._id, self._call_id = new_id(prefix), new_id("call_")
        self._has_summary = summarizes and self._type == "reasoning"
        self._logprobs: list[Json] = []

    def events(self, change: Change, logprobs: list[Json], *, is_cut: bool) -> Iterator[Json]:
        """`logprobs` are those of the change's text. `is_cut` says the token limit ended it."""
        has_part = self._tool is None  # text and reasoning have a content part; calls have none
        self._logprobs += logprobs
        if change.stage == "begin":
            yield self._item_event("added", self._item("", "in_progress"))
            if has_part:
                yield self._event("response.content_part.added", part=self._part(""))
            yield from self._summary_event("part.added", part=_summary(""))
        elif change.stage == "grow" and self._event_prefix:
            # A custom tool's call is not streamed, so its only delta has the whole input.
            text = self._text if self._type == "custom_tool_call" else change.text
            yield self._text_event("delta", logprobs, delta=text)
            yield from self._summary_event("text.delta", delta=text)
        elif change.stage == "end":
            is_whole = not is_cut if has_part else self._block.call is not None
            if self._event_prefix and (has_part or is_whole):
                yield self._text_event("done", self._logprobs, **{self._field: self._text})
            if has_part:
                yield self._event("response.content_part.done", part=self._part(self._text))
            yield from self._summary_event("text.done", text=self._text)
            yield from self._summary_event("part.done", part=_summary(self._text))
            status = "completed" if is_whole else "incomplete"
            yield self._item_event("done", self._item(self._text, status))

    @property
    def snapshot(self) -> Json:
        part = {"content": [self._part(self._text)]} if self._tool is None else {}
        summary = {"summary": [_summary(self._text)]} if self._has_summary else {}
        return self._item(self._text, "in_progress") | part | summary

    @property
    def _text(self) -> str:
        if self._type == "custom_tool_call" and self._block.call:
            return custom_input(self._block.call.arguments)
        return self._block.text

    def _item(self, text: str, status: str) -> Json:
        item: Json = {"id": self._id, "type": self._type, "status": status}
        content = [] if status == "in_progress" else [self._part(text)]
        if self._type == "message":
            return item | {"role": "assistant", "content": content}
        if self._tool is None:
            encoded = {"encrypted_content": encode_reasoning(text)} if content else {}
            summary = [_summary(text)] if content and self._has_summary else []
            return item | {"summary": summary, "content": content, **encoded}
        item["call_id"] = self._call_id
        if self._type == "tool_search_call":
            arguments = self._block.call.arguments if self._block.call else {}
            return item | {"execution": "client", "arguments": arguments}
        names = {"name": self._tool.name, "namespace": self._tool.namespace}
        return item | without_nulls(names) | {self._field: text}

    def _part(self, text: str) -> Json:
        if self._type == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {
            "type": "output_text",
            "text": text,
            "annotations": [],
            "logprobs": [*self._logprobs],
        }

    def _item_event(self, stage: str, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": self._index, "item": item}

    def _text_event(self, stage: str, logprobs: list[Json], **fields: object) -> Json:
        scored: Json = {"logprobs": logprobs} if self._type == "message" else {}
        return self._event(f"{self._event_prefix}.{stage}", **fields, **scored)

    def _summary_event(self, kind: str, **fields: object) -> Iterator[Json]:
        if self._has_summary:
            place = {"item_id": self._id, "output_index": self._index, "summary_index": 0}
            yield {"type": f"response.reasoning_summary_{kind}", **place, **fields}

    def _event(self, kind: str, **fields: object) -> Json:
        part = {"content_index": 0} if self._tool is None else {}
        return {"type": kind, "item_id": self._id, "output_index": self._index, **part, **fields}


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}
