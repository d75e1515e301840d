"""Several API keys, each with its own cache, stored responses and share of the queue."""

import contextlib

import pytest

from callwright.serve.api.keys import ApiKeys
from callwright.serve.engine import StartupError
from tests.checkpoints import TEXT
from tests.serve.server.clients import CHAT, ask, endless, sent
from tests.servers import HTTP, metrics_of, wait_until

RED, BLUE, OWN = ({"x-api-key": key} for key in ("r==", "b#1", "own"))


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text("red=r==\nblue=b#1\n")
    return tmp_path / "keys"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffred=r==\r\nblue=b#1",
        "# Teams\n\n  red = r==  \nblue:\tb#1 # until May\n",
        "red: \"r==\"\nblue='b#1'\nred=older\n",
    ],
)
def test_a_file_as_people_write_it(keys, text):
    keys.write_bytes(text.encode())
    known = ApiKeys("own", keys)
    found = [known.client_of(key) for key in ("r==", "b#1", "own", "red", "")]
    assert found == ["red", "blue", "default", None, None]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"# None yet", "has no keys"),
        *((line, "is not NAME=KEY") for line in (b'a=""', b"a= #gone", b"a: null")),
        *((line, "not expanded") for line in (b"a=sk-${SECRET}", b"a=$SECRET-1", b'a="$(SECRET)"')),
        (b" \n", "is empty"),
        (b"a=1\nSECRET==", "line 2 .* is not NAME=KEY"),
        (b"red team=SECRET x", "line 1 .* is not NAME=KEY"),
        (b"red team=SECRET", "line 1 .* is not NAME=KEY"),
        (b"a=SECRET\nb=SECRET", "line 2 .* repeats a key"),
        (b"default=SECRET", "that of --api-key"),
        ("a=SECRET".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_faulty_file_is_named_but_not_quoted(keys, content, words):
    keys.write_bytes(content)
    with pytest.raises(StartupError, match=words) as raised:
        ApiKeys(None, keys)
    assert "SECRET" not in str(raised.value)


def test_keys_change_with_no_restart_and_a_broken_edit_changes_none(start, keys, caplog):
    url = start(api_key_file=keys).url

    def statuses():
        return [HTTP.get(f"{url}/props", headers=one).status_code for one in (RED, BLUE, OWN, {})]

    assert statuses() == [200, 200, 401, 401]
    keys.write_text("blue=b#1\ngreen=own\n")
    assert statuses() == [401, 200, 200, 401]
    keys.write_text("oops")
    assert statuses() == [401, 200, 200, 401]
    assert caplog.text.count("The API keys stay as they were") == 1
    keys.write_text("")
    assert statuses() == [401, 200, 200, 401]
    keys.write_text("# All revoked")
    assert statuses() == [401] * 4


def test_each_key_has_its_own_prefixes_responses_and_metrics(start, keys):
    url = start(api_key="own", api_key_file=keys, public_metrics=True, allow_updates=True).url
    replies = [ask(url, "/v1/responses", key, text=TEXT[:300]).json() for key in (RED, BLUE, RED)]
    cached = [one["usage"]["input_tokens_details"]["cached_tokens"] for one in replies]
    assert cached[0] == cached[1] == 0 < cached[2]
    stored, item = f"{url}/v1/responses/{replies[0]['id']}", replies[0]["output"][0]["id"]
    for key, statuses in (BLUE, [404, 400, 404]), (OWN, [404, 400, 404]), (RED, [200] * 3):
        referring = HTTP.post(
            f"{url}/v1/responses/input_tokens",
            json={"input": [{"role": "user", "content": "Hi"}, {"id": item}]},
            headers=key,
        )
        tries = HTTP.get(stored, headers=key), referring, HTTP.delete(stored, headers=key)
        assert [one.status_code for one in tries] == statuses
    restoring = (HTTP.post(f"{url}/restore_cache", headers=key) for key in (RED, OWN))
    assert [one.status_code for one in restoring] == [403, 200]
    metrics = metrics_of(url)
    assert metrics["key_tokens_total red cached"] == cached[2]
    assert metrics["key_requests_total blue 404"] == 2


def test_a_batch_job_that_fills_the_queue_does_not_keep_another_key_out(start, keys, engine):
    url, places = start(api_key_file=keys, max_queue=2).url, engine.limits.max_batch + 2
    with contextlib.ExitStack() as stack:
        for _ in range(places):
            stack.enter_context(contextlib.closing(sent(url, CHAT, endless(priority=-5), RED)))
        wait_until(lambda: len(engine.scheduler.running) + len(engine.scheduler.waiting) == places)
        assert ask(url, CHAT, RED).status_code == 429
        assert ask(url, CHAT, BLUE).is_success
        assert len(engine.scheduler.running) + len(engine.scheduler.waiting) == places
    wait_until(lambda: engine.is_idle)


def test_a_priority_overtakes_and_one_that_is_no_number_is_reported(url, engine):
    with contextlib.ExitStack() as stack:
        for _ in range(count := engine.limits.max_batch + 1):
            stack.enter_context(contextlib.closing(sent(url, CHAT, endless())))
        wait_until(lambda: len(engine.scheduler.running) + len(engine.scheduler.waiting) == count)
        assert ask(url, priority=-1).json()["diagnostics"] == []
        assert len(engine.scheduler.running) + len(engine.scheduler.waiting) == count
    wait_until(lambda: engine.is_idle)
    (note,) = ask(url, priority="high").json()["diagnostics"]
    assert "not an integer" in note["message"]
