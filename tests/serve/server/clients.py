"""Requests for any generating route, and clients that misbehave."""

import http.client
import json
import socket

from callwright.serve.api import app
from tests.serve.api.bodies import limit_field, text_field
from tests.servers import HTTP

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ROUTES = [CHAT, RESPONSES, MESSAGES, "/v1/completions"]
POST_ROUTES = list(app._POST_ROUTES)


def body_of(text="Hello", limit=2, **fields):
    said = {"messages": [{"role": "user", "content": text}], "input": text, "prompt": text}
    said["content"] = text
    return said | {"max_tokens": limit, "max_output_tokens": limit} | fields


def encoded(route, body):
    """Leaves out the other routes' names for the text and the limit."""
    own = text_field(route), limit_field(route)
    names = {"messages", "input", "prompt", "content", "max_tokens", "max_output_tokens"}
    others = names.difference(own)
    return json.dumps({name: value for name, value in body.items() if name not in others})


def endless(**fields):
    return body_of(limit=40_000, ignore_eos=True, **fields)


def ask(url, route=CHAT, headers=None, **fields):
    return HTTP.post(url + route, content=encoded(route, body_of(**fields)), headers=headers)


def sent(url, route, body, headers=()):
    """The connection of a request whose reply nobody reads yet. Its window is small."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    connection.sock.settimeout(60)
    connection.sock.connect((connection.host, connection.port))
    connection.request("POST", route, encoded(route, body), dict(headers))
    return connection


def half_sent(url, route, data=b" " * 9999):
    """The connection of a request that has sent only the first half of its body."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.request("POST", route, data[: len(data) // 2], {"Content-Length": len(data)})
    return connection


def events_in(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def error_in(text):
    """The message of a whole reply's error, or of the event that ends a stream."""
    last = (events_in(text) or [json.loads(text)])[-1]
    return last.get("response", last)["error"]["message"]
