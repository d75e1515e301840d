"""Metrics and the log."""

import json
import logging
import re
from pathlib import Path

import pytest

from callwright.serve.chat.outcomes import call_outcomes
from callwright.serve.telemetry.logs import GuardedFormatter
from callwright.toolcalls import Call
from callwright.toolcalls.dialects import DIALECTS, QWEN_XML
from callwright.toolcalls.events import Code, Diagnostic
from callwright.toolcalls.parser.streaming import Parser
from callwright.toolcalls.toolbox import Toolbox
from tests.scripted import wanting
from tests.serve.server.clients import CHAT, ROUTES, ask
from tests.servers import HTTP, WEATHER, metrics_of, wait_until

CALL = QWEN_XML.write([Call("get_weather", {"city": "Porto"})])
BARE = CALL.removeprefix("<tool_call>\n")
SECRET = "hush"
FORGERY = f"{SECRET}\n12:00:00 ERROR forged\r\x1b[2J\u2028\x85"


def counted(metrics, name):
    """The series of one metric that are not zero, by their label."""
    own = {key: value for key, value in metrics.items() if key.startswith(f"{name} ") and value}
    return {key.removeprefix(f"{name} "): value for key, value in own.items()}


def lines_of(caplog, reply):
    def found():
        return [line for line in caplog.text.splitlines() if reply.headers["x-request-id"] in line]

    wait_until(found)
    return found()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_request_is_counted_and_logged_once(url, caplog, route, stream):
    text = f"{SECRET} " * 10
    fields = {"text": text, "limit": 5, "ignore_eos": True, "cache_salt": f"{route}{stream}"}
    ask(url, route, **fields)
    reply = ask(url, route, stream=stream, **fields)
    (line,) = lines_of(caplog, reply)
    counts = re.search(r" prompt=(\d+) cached=(\d+) output=5 finish=length:1$", line)
    length, cached = map(int, counts.groups())
    metrics = metrics_of(url)

    assert f"POST {route} 200 " in line
    assert re.search(r'"id": ?"([^"]+)"', reply.text)[1] in line
    assert SECRET not in caplog.text
    assert cached == (length - 1) // 16 * 16 == metrics["cached_tokens_total"]
    assert (metrics["prompt_tokens_total"], metrics["output_tokens_total"]) == (2 * length, 10)
    assert counted(metrics, "requests_total") == {f"{route} 200": 2}
    assert (metrics["first_token_seconds_count"], metrics["token_seconds_count"]) == (2, 8)
    parts = metrics["first_token_seconds_sum"] + metrics["token_seconds_sum"]
    assert 0 < parts < metrics[f"request_seconds_sum {route}"]


def test_several_choices_count_their_prompt_once(url):
    usage = ask(url, n=3, ignore_eos=True).json()["usage"]
    metrics = metrics_of(url)
    assert metrics["prompt_tokens_total"] == usage["prompt_tokens"]
    assert metrics["output_tokens_total"] == usage["completion_tokens"] == 6


@pytest.mark.parametrize(
    ("text", "fields", "outcomes", "codes"),
    [
        ("No call.", {}, {}, {}),
        (CALL, {}, {"clean": 1}, {}),
        (CALL, {"tool_choice": "required"}, {"forced": 1}, {}),
        (f"{BARE}\n{CALL}", {}, {"repaired": 1, "clean": 1}, {"missing_wrapper": 1}),
        (CALL, {"limit": 32}, {"failed": 1}, {"truncated_call": 1}),
        (CALL.replace("get_weather", "launch"), {}, {"failed": 1}, {"unknown_tool": 1}),
        (
            QWEN_XML.write([Call("get_weather", {})]),
            {"auto_constraint": False},
            {"failed": 1},
            {"schema_breach": 1},
        ),
    ],
)
def test_calls_are_counted_by_outcome(url, engine, text, fields, outcomes, codes):
    wanted = wanting(engine.tokenizer, text)
    ask(url, **{"limit": 300, **fields}, tools=[WEATHER], processors=wanted).raise_for_status()
    metrics = metrics_of(url)
    assert counted(metrics, "tool_calls_total") == outcomes
    assert counted(metrics, "diagnostics_total") == codes


def test_an_outcome_does_not_depend_on_how_the_text_arrives():
    seen = set()
    for line in (Path(__file__).parents[2] / "data/tool_call_cases.jsonl").read_text().splitlines():
        case = json.loads(line)

        def outcomes(pieces, case=case):
            tools, thinks = Toolbox(case["tools"]), case["starts_in_reasoning"]
            parser = Parser(tools, DIALECTS[case["format"]], starts_in_reasoning=thinks)
            batches = [*map(parser.feed, pieces), parser.finish(case["stopped"])]
            return [one for events in batches for one in call_outcomes(events, is_forced=False)]

        whole = outcomes([case["text"]])
        assert outcomes(case["text"]) == whole, case["id"]
        assert len(whole) >= len(case["expect"]["calls"]), case["id"]
        assert case["expect"]["diagnostic"] is not False or set(whole) <= {"clean"}, case["id"]
        seen.update(whole)
    assert seen == {"clean", "repaired", "failed"}


def test_a_client_cannot_add_series_and_probes_are_left_out(url, caplog):
    for path in ("/one", "/two", "/v1/models/one", "/v1/models/two", "/health", "/metrics"):
        HTTP.get(url + path)
    expected = {"other 404": 2, "/v1/models/{name:path} 200": 2}
    assert counted(metrics_of(url), "requests_total") == expected
    assert "/health" not in caplog.text


@pytest.mark.parametrize("log_prompts", [False, True])
def test_users_text_is_logged_only_on_request_and_never_starts_a_line(
    url, engine, prompts, caplog, monkeypatch, log_prompts
):
    caplog.set_level(logging.DEBUG if log_prompts else logging.INFO, "callwright")
    monkeypatch.setattr(caplog.handler, "formatter", GuardedFormatter(log_prompts=log_prompts))
    unknown = wanting(engine.tokenizer, CALL.replace("get_weather", SECRET))
    replies = [
        ask(url, text=FORGERY, model=FORGERY, tools=[WEATHER], processors=unknown, limit=300),
        ask(url, tool_choice=FORGERY),
        HTTP.get(f"{url}/%0A12:00:00%20ERROR%20forged%1B"),
    ]

    def fail(*_, **__):
        raise ValueError(FORGERY)

    for owner, name in ((engine, "submit"), (prompts, "build")):
        monkeypatch.setattr(owner, name, fail)
        replies.append(ask(url))
    assert [reply.status_code for reply in replies] == [200, 400, 404, 500, 500]
    assert "diagnostics=unknown_tool:1" in lines_of(caplog, replies[0])[-1]
    assert all(lines_of(caplog, reply) for reply in replies)

    log = caplog.handler.stream.getvalue()
    assert (SECRET in log) == log_prompts
    assert (log.count("Traceback"), log.count("in fail\n")) == (2, 2)
    for line in log.split("\n")[:-1]:
        assert line.isprintable()
        assert re.match(r"    |\S+ [A-Z]+ (req_|A request could not)", line)
    assert metrics_of(url)[f"requests_total {CHAT} 500"] == 2


def test_a_stray_marker_does_not_hide_a_breach_of_the_schema():
    notes = [Diagnostic(code, "", "") for code in (Code.STRAY_MARKER, Code.SCHEMA_BREACH)]
    assert call_outcomes([Call("f", {}), *notes], is_forced=False) == ["failed"]
