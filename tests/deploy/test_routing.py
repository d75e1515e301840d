"""Where the router sends a request, and what arrives, seen by replicas that only record."""

import asyncio
import contextlib
import copy
import json
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import StreamingResponse

from tests.deploy.programs import routing
from tests.servers import serving, wait_until

CHAT = "/v1/chat/completions"
SESSION_HEADERS = {"x-session-affinity", "x-claude-code-session-id", "session-id"}
CONVERSATIONS = range(24)


class Recorder:
    """Answers with its number. The header x-delay holds back the headers, and then the body."""

    def __init__(self, number):
        self.number, self.health, self.request, self.body = number, 200, None, None

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        request, status = Request(scope, receive), self.health
        if request.url.path != "/health":
            self.request, self.body, status = request, await request.body(), 200
        delay = float(request.headers.get("x-delay", 0))

        async def body():
            await asyncio.sleep(delay / 10)
            yield json.dumps({"id": f"resp_{uuid.uuid4().hex}", "replica": self.number})

        await asyncio.sleep(delay)
        await StreamingResponse(body(), status)(scope, receive, send)


class Fleet:
    def __init__(self, stack):
        self.replicas = [Recorder(number) for number in range(3)]
        self.urls = [stack.enter_context(serving(replica)) for replica in self.replicas]
        router = stack.enter_context(routing(self.urls, FULL="4"))
        self.client = stack.enter_context(httpx.Client(base_url=router))

    def send(self, path=CHAT, **request):
        return self.client.post(path, **request).raise_for_status().json()["replica"]

    def homes(self):
        return [self.send(headers={"x-session-affinity": f"s{n}"}) for n in CONVERSATIONS]


@pytest.fixture(scope="module")
def fleet():
    with contextlib.ExitStack() as stack:
        fleet = Fleet(stack)
        wait_until(lambda: len(set(fleet.homes())) == 3)
        yield fleet


def turn(role, content):
    return {"content": content, "role": role}


@pytest.mark.parametrize(
    "client",
    [
        "claude-code",
        "codex",
        "opencode",
        "opencode-messages",
        "opencode-responses",
        "qwen-code",
    ],
)
@pytest.mark.parametrize("key", ["session", "question"])
def test_an_agents_conversations_are_spread_and_each_stays(fleet, shared, client, key):
    files = sorted((shared / "clients/requests").glob(f"{client}-turn?.json"))
    first, second = (json.loads(file.read_text()) for file in files)
    has_session = key == "session" and not SESSION_HEADERS.isdisjoint(first["headers"])

    def replay(recorded, number):
        headers, body = recorded["headers"], json.dumps(recorded["body"])
        if has_session:
            headers = headers | dict.fromkeys(SESSION_HEADERS & set(headers), f"s{number}")
        else:
            headers = {name: headers[name] for name in set(headers) - SESSION_HEADERS}
            body = body.replace("a.txt", f"{number}.txt")
        return fleet.send(recorded["path"], headers=headers, content=body)

    homes = [replay(first, number) for number in CONVERSATIONS]
    assert set(homes) == {0, 1, 2}
    assert [replay(second, number) for number in CONVERSATIONS] == homes


def test_a_conversation_stays_as_it_grows_to_megabytes(fleet):
    system = turn("system", 'Braces } and "role": "user" in 字 text {{. \\' * 2000)
    later = [turn("assistant", "Here."), turn("user", "More. " * 50_000)]
    homes = []
    for number in CONVERSATIONS:
        opening = [system, turn("user", f'"{{" 字 {number}')]
        homes.append(fleet.send(json={"messages": opening}))
        assert fleet.send(json={"messages": opening + later * 4}) == homes[-1]
    assert set(homes) == {0, 1, 2}


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_request_arrives_unchanged(fleet, is_chunked):
    body = json.dumps({"messages": [turn("user", f"Line {n}") for n in range(200_000)]}).encode()
    headers = {"anthropic-beta": "one,two", "authorization": "Bearer key"}
    content = iter([body[:10], body[10:]]) if is_chunked else body
    replica = fleet.replicas[fleet.send("/v1/messages?beta=true", content=content, headers=headers)]
    assert replica.body == body
    assert replica.request.url.query == "beta=true"
    assert headers.items() <= dict(replica.request.headers).items()


@pytest.mark.parametrize(
    "body",
    [
        "",
        '{"prompt": "Once"}',
        '{"messages": [' + "{" * 300_000,
        json.dumps({"messages": [turn("user", "Long. " * 100_000)]}),
    ],
    ids=["empty", "completion", "malformed", "long-opening"],
)
def test_requests_with_no_key_are_spread(fleet, body):
    assert {fleet.send(content=body) for _ in range(12)} == {0, 1, 2}


def test_a_full_replica_spills_over_and_then_takes_its_conversation_back(fleet):
    same = {"x-session-affinity": "few-shot"}
    home = fleet.send(headers=same)
    with ThreadPoolExecutor(15) as pool:
        sent = []
        for _ in range(15):
            sent.append(pool.submit(fleet.send, headers=same | {"x-delay": "2"}))
            time.sleep(0.05)
        replicas = [one.result() for one in sent]
    assert replicas[:4] == [home] * 4 != replicas[1:5]
    assert Counter(replicas) == {0: 5, 1: 5, 2: 5}
    assert fleet.send(headers=same) == home


def test_two_routers_agree_whatever_order_dns_gives(fleet):
    with routing(fleet.urls[::-1]) as url, httpx.Client(base_url=url) as client:
        other = copy.copy(fleet)
        other.client = client
        wait_until(lambda: len(set(other.homes())) == 3)
        assert other.homes() == fleet.homes()


def test_a_slow_responses_id_is_noted(fleet):
    reply = fleet.client.post("/v1/responses", headers={"x-delay": "1.5"}).json()
    for number in CONVERSATIONS:
        body = {"input": f"Question {number}", "previous_response_id": reply["id"]}
        assert fleet.send("/v1/responses", json=body) == reply["replica"]


@pytest.mark.parametrize("fault", ["unhealthy", "unlisted"])
def test_only_a_lost_replicas_conversations_move(fleet, fault):
    before, urls = fleet.homes(), list(fleet.urls)
    if fault == "unhealthy":
        fleet.replicas[0].health = 503
    else:
        del fleet.urls[0]
    try:
        wait_until(lambda: 0 not in fleet.homes())
        assert all(old in (0, new) for old, new in zip(before, fleet.homes(), strict=True))
    finally:
        fleet.replicas[0].health, fleet.urls[:] = 200, urls
    wait_until(lambda: 0 in fleet.homes())
