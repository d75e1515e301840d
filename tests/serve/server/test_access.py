"""The API key, other origins, and tenants' prefixes."""

import contextlib
import socket

import anthropic
import httpx
import openai
import pytest

from callwright.serve import server as server_module
from callwright.serve.options import ServerOptions
from tests.serve.server.clients import CHAT, ROUTES, ask, body_of
from tests.servers import HTTP, metrics_of

KEY = "open-sesame"
ELSEWHERE = "https://pages.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}


def test_every_route_needs_the_key_but_health_and_the_page(start):
    server = start(api_key=KEY)
    calls = [(method, route.path) for route in server.app.routes for method in route.methods]
    with httpx.Client(base_url=server.url) as client:
        statuses = {call: client.request(*call).status_code for call in [*calls, ("GET", "/x")]}
    assert {path for (_, path), status in statuses.items() if status != 401} == {"/", "/health"}
    assert statuses["GET", "/"] == statuses["GET", "/health"] == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": f"bearer  {KEY}"}, 200),
        ({"x-api-key": KEY}, 200),
        ({"x-api-key": "none", "Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"x-api-key": KEY[:-1]}, 401),
        ({"x-api-key": KEY.upper()}, 401),
        ({"x-api-key": "é".encode()}, 401),
    ],
)
def test_the_ways_to_send_a_key(start, headers, status):
    assert HTTP.get(f"{start(api_key=KEY).url}/props", headers=headers).status_code == status


def test_the_sdks_send_the_key_and_understand_a_refusal(start, caplog):
    url, fields = start(api_key=KEY).url, {"messages": body_of()["messages"], "max_tokens": 1}

    def by_openai(key):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key)
        return client.chat.completions.create(model="any", **fields)

    def by_anthropic(key):
        return anthropic.Anthropic(base_url=url, api_key=key).messages.create(model="a", **fields)

    for create, sdk in ((by_openai, openai), (by_anthropic, anthropic)):
        assert create(KEY)._request_id.startswith("req_")
        with pytest.raises(sdk.AuthenticationError, match="API key"):
            create(f"not-{KEY}")
    assert KEY not in HTTP.get(f"{url}/props", headers={"x-api-key": KEY}).text + caplog.text


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [("0.0.0.0", None, True), ("::", None, True), ("0.0.0.0", KEY, False), ("::1", None, False)],
)
def test_listening_beyond_loopback_without_a_key_warns(monkeypatch, caplog, address, key, warns):
    class Pretending(socket.socket):
        """Really on loopback, whatever it says."""

        def getsockname(self):
            return address, super().getsockname()[1]

    listener = Pretending(fileno=socket.create_server(("127.0.0.1", 0)).detach())
    monkeypatch.setattr(server_module, "_listen", lambda *_: listener)
    with contextlib.closing(server_module.HttpServer(ServerOptions(api_key=key))):
        assert ("Set --api-key" in caplog.text) == warns


def test_by_default_only_the_servers_own_page_may_call(url):
    assert ask(url, headers={"Origin": url}).status_code == 200
    for headers in (
        {"Origin": ELSEWHERE},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        # A site that has pointed its own name at loopback.
        {
            "Origin": "http://pages.example",
            "Host": "pages.example",
            "Sec-Fetch-Site": "same-origin",
        },
    ):
        for reply in (ask(url, headers=headers), HTTP.options(url + CHAT, headers=headers)):
            assert reply.status_code == 403
            assert "access-control-allow-origin" not in reply.headers


def test_the_page_works_behind_a_proxy_when_there_is_a_key(start):
    headers = {"Origin": ELSEWHERE, "Sec-Fetch-Site": "same-origin", "x-api-key": KEY}
    assert ask(start(api_key=KEY).url, headers=headers).status_code == 200


def test_an_allowed_origin_may_call_but_still_needs_the_key(start):
    url, origin = start(api_key=KEY, allow_origin=[ELSEWHERE]).url, {"Origin": ELSEWHERE}
    replies = [
        HTTP.options(url + CHAT, headers=origin | PREFLIGHT),
        ask(url, headers=origin | {"x-api-key": KEY}),
        ask(url, headers=origin),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 401]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {ELSEWHERE}
    assert (
        ask(url, headers={"Origin": "https://other.example", "x-api-key": KEY}).status_code == 403
    )


@pytest.mark.parametrize("route", ROUTES)
def test_a_prefix_is_shared_only_under_one_salt(url, route):
    def is_cached(**salt):
        before = metrics_of(url)["cached_tokens_total"]
        ask(url, route, text=f"{route} is salted. " * 4, **salt).raise_for_status()
        return metrics_of(url)["cached_tokens_total"] > before

    salts = [{"cache_salt": f"one {route}"}, {"cache_salt": f"two {route}"}]
    assert [is_cached(**salt) for salt in salts * 2] == [False, False, True, True]
