"""Reads a raw reply of any generating route, streamed or whole."""

import json

from anthropic.lib.streaming._messages import accumulate_event
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tests.serve.api.bodies import CHAT, MESSAGES, RESPONSES


def whole_reply(route, response):
    """The reply's JSON. A stream is folded into the same shape, by the SDKs where they can."""
    if "event-stream" not in response.headers["content-type"]:
        return response.json()
    lines = response.text.splitlines()
    *_, last = events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    if route == RESPONSES:
        return last["response"]
    if route == MESSAGES:
        return _fold_message(events)
    if route == CHAT:
        state = ChatCompletionStreamState()
        for event in events:
            state.handle_chunk(ChatCompletionChunk.model_validate(event))
        folded = state.current_completion_snapshot.to_dict(warnings=False)
        return folded | {"diagnostics": last["diagnostics"]}
    text = "".join(event["choices"][0]["text"] for event in events)
    return last | {"choices": [last["choices"][0] | {"text": text}]}


def _fold_message(events):
    snapshot, buffers = None, {}
    for event in events:
        if event["type"] != "ping":
            snapshot = accumulate_event(event=event, current_snapshot=snapshot, json_bufs=buffers)
    return snapshot.to_dict(warnings=False) | {"diagnostics": events[-2]["diagnostics"]}


def text_of(reply):
    if "output" in reply:
        messages = [item for item in reply["output"] if item["type"] == "message"]
        return "".join(item["content"][0]["text"] for item in messages)
    if "choices" in reply:
        choice = reply["choices"][0]
        return choice["text"] if "text" in choice else choice["message"]["content"]
    return "".join(block.get("text", "") for block in reply["content"])


def diagnostics_of(reply):
    found = reply["diagnostics"]
    return found["entries"] if isinstance(found, dict) else found
