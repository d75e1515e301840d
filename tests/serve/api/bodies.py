"""Raw request bodies, for what the SDKs would not send."""

import json

CHAT, RESPONSES, MESSAGES = PROTOCOLS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
COMPLETIONS = "/v1/completions"
GENERATING = (*PROTOCOLS, COMPLETIONS)
COUNTING = ("/v1/responses/input_tokens", "/v1/messages/count_tokens", "/apply-template")
ROUTES = (*GENERATING, *COUNTING, "/tokenize", "/detokenize")


def limit_field(route):
    return "max_output_tokens" if route.startswith(RESPONSES) else "max_tokens"


def text_field(route):
    own = {COMPLETIONS: "prompt", "/tokenize": "content", "/detokenize": "unused"}
    return own.get(route, "input" if route.startswith(RESPONSES) else "messages")


def body_for(route, text="Hello", /, **fields):
    field = text_field(route)
    said = [{"role": "user", "content": text}] if field in ("input", "messages") else text
    if route == "/detokenize":
        return {"tokens": [5]} | fields
    return {field: said, limit_field(route): 1} | fields


def tool_for(route, name="f", schema=None, **fields):
    if route == MESSAGES:
        return {"name": name, "input_schema": schema, **fields}
    function = {"name": name, "parameters": schema, **fields}
    return {"type": "function", **({"function": function} if route == CHAT else function)}


def choice_for(route, name=None):
    """Forces this tool, or any."""
    if route == MESSAGES:
        return {"type": "tool", "name": name} if name else {"type": "any"}
    return tool_for(route, name) if name else "required"


def format_for(route, schema):
    """The field that asks for a strict answer, and its path."""
    form = {"type": "json_schema", "schema": schema, "strict": True}
    if route in (CHAT, COMPLETIONS):
        return {"response_format": form}, "response_format"
    outer = "text" if route == RESPONSES else "output_config"
    return {outer: {"format": form}}, f"{outer}.format"


def round_trip(route, result, argument=None):
    """A question, a call, and its result."""
    ask, arguments = {"role": "user", "content": "Hello"}, {"x": argument or result}
    call = {"name": "f", "arguments": json.dumps(arguments)}
    if route == CHAT:
        calls = [{"id": "c", "type": "function", "function": call}]
        answer = {"role": "tool", "tool_call_id": "c", "content": result}
        return [ask, {"role": "assistant", "tool_calls": calls}, answer]
    if route == RESPONSES:
        answer = {"type": "function_call_output", "call_id": "c", "output": result}
        return [ask, {"type": "function_call", "call_id": "c", **call}, answer]
    use = {"type": "tool_use", "id": "c", "name": "f", "input": arguments}
    answer = {"type": "tool_result", "tool_use_id": "c", "content": result}
    return [ask, {"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
