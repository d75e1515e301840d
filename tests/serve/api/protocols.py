"""One way to hold a conversation over each protocol, through the official SDKs.

The clients check every reply and event against the SDKs' own types, and streams are read by the
SDKs' stream helpers.
"""

import functools
import json
from typing import NamedTuple

import anthropic

from tests.servers import client_for


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list
    finish: str
    codes: list
    ids: list
    prompt_tokens: int
    cached_tokens: int


@functools.cache
def anthropic_client(url):
    return anthropic.Anthropic(
        base_url=url, api_key="none", max_retries=0, _strict_response_validation=True
    )


class Dialogue:
    """`choice` is auto, none, required or a tool's name. Tools are bare function definitions."""

    def __init__(self, url, is_streamed):
        self.url, self.is_streamed, self.history = url, is_streamed, []
        self.events = []

    def ask(self, text="Hello", *, tools=(), choice="auto", think=False, limit=600, **options):
        if text:
            self.history.append({"role": "user", "content": text})
        extra = {"chat_template_kwargs": {"think": think}} | options.pop("extra", {})
        fields = self.fields(tools, choice, limit, think, **options)
        return self.send({"model": "any", "extra_body": extra, **fields})


class Chat(Dialogue):
    def fields(self, tools, choice, limit, think, parallel=True, schema=None, hosted=False):
        named = {"type": "function", "function": {"name": choice}}
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return {
            "messages": self.history,
            "tools": [{"type": "function", "function": tool} for tool in tools]
            + [{"type": "web_search"}] * hosted,
            "tool_choice": choice if choice in ("auto", "none", "required") else named,
            "parallel_tool_calls": parallel,
            "max_tokens": limit,
            **({"response_format": form} if schema else {}),
        }

    def send(self, fields):
        completions = client_for(self.url).chat.completions
        if self.is_streamed:
            with completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                self.events = [event.chunk for event in stream if event.type == "chunk"]
                reply, last = stream.current_completion_snapshot, self.events[-1]
        else:
            reply = last = completions.create(**fields)
        message, finish = reply.choices[0].message, reply.choices[0].finish_reason
        self.history.append(message.model_dump(exclude={"parsed"}))
        calls = message.tool_calls or []
        return Answer(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, _loads(call.function.arguments)) for call in calls],
            {"tool_calls": "calls"}.get(finish, finish),
            [found["code"] for found in last.diagnostics],
            [call.id for call in calls],
            last.usage.prompt_tokens,
            last.usage.prompt_tokens_details.cached_tokens,
        )

    def give(self, results):
        self.history += [
            {"role": "tool", "tool_call_id": i, "content": text} for i, text in results
        ]

    def argument_pieces(self):
        deltas = [choice.delta for chunk in self.events for choice in chunk.choices]
        return [call.function.arguments for delta in deltas for call in delta.tool_calls or []]


class Responses(Dialogue):
    def fields(self, tools, choice, limit, think, parallel=True, schema=None, hosted=False):
        named = {"type": "function", "name": choice}
        form = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
        return {
            "input": self.history,
            "tools": [{"type": "function", **tool} for tool in tools]
            + [{"type": "web_search"}] * hosted,
            "tool_choice": choice if choice in ("auto", "none", "required") else named,
            "parallel_tool_calls": parallel,
            "max_output_tokens": limit,
            **({"text": form} if schema else {}),
        }

    def send(self, fields):
        responses = client_for(self.url).responses
        if self.is_streamed:
            with responses.stream(**fields) as stream:
                self.events = list(stream)
            assert [event.sequence_number for event in self.events] == list(range(len(self.events)))
            reply = self.events[-1].response
            deltas = [e.delta for e in self.events if e.type == "response.output_text.delta"]
            assert "".join(deltas) == reply.output_text
        else:
            reply = responses.create(**fields)
        # As opencode does, send reasoning back through its opaque field alone.
        items = [item.to_dict(warnings=False) for item in reply.output]
        self.history += [i | {"content": None} if i["type"] == "reasoning" else i for i in items]
        calls = [item for item in reply.output if item.type == "function_call"]
        return Answer(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, _loads(call.arguments)) for call in calls],
            "length" if reply.status == "incomplete" else "calls" if calls else "stop",
            [found["code"] for found in reply.diagnostics],
            [call.call_id for call in calls],
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
        )

    def give(self, results):
        kind = "function_call_output"
        self.history += [{"type": kind, "call_id": i, "output": text} for i, text in results]

    def argument_pieces(self):
        return [e.delta for e in self.events if e.type == "response.function_call_arguments.delta"]


class Messages(Dialogue):
    def fields(self, tools, choice, limit, think, parallel=True, schema=None, hosted=False):
        kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice, "tool")
        named = {"name": choice} if kind == "tool" else {}
        declared = [
            {key.replace("parameters", "input_schema"): value for key, value in tool.items()}
            for tool in tools
        ]
        return {
            "messages": self.history,
            "tools": declared + [{"type": "web_search_20250305", "name": "web_search"}] * hosted,
            "tool_choice": {"type": kind, "disable_parallel_tool_use": not parallel, **named},
            "max_tokens": limit,
            "thinking": {"type": "adaptive"},
            **(
                {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
                if schema
                else {}
            ),
        }

    def send(self, fields):
        messages = anthropic_client(self.url).messages
        if self.is_streamed:
            with messages.stream(**fields) as stream:
                self.events = list(stream)
                reply = stream.get_final_message()
            (last,) = [event for event in self.events if event.type == "message_delta"]
            diagnostics = last.diagnostics["entries"]
        else:
            reply = messages.create(**fields)
            diagnostics = reply.diagnostics.entries
        # As Claude Code does, send reasoning back through its signature alone.
        blocks = [block.to_dict() for block in reply.content]
        blocks = [one | {"thinking": ""} if one["type"] == "thinking" else one for one in blocks]
        self.history.append({"role": "assistant", "content": blocks})
        calls = [block for block in reply.content if block.type == "tool_use"]
        return Answer(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            {"tool_use": "calls", "end_turn": "stop", "max_tokens": "length"}[reply.stop_reason],
            [found["code"] for found in diagnostics],
            [call.id for call in calls],
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            reply.usage.cache_read_input_tokens,
        )

    def give(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": i, "content": text} for i, text in results]
        self.history.append({"role": "user", "content": blocks})

    def argument_pieces(self):
        return [event.partial_json for event in self.events if event.type == "input_json"]


def _loads(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
