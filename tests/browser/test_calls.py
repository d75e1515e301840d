"""Tools as people write them, forced and parallel calls, and their results."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser.actions import calling, finished, said, send

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
LS = {"name": "ls", "parameters": SCHEMA}


def test_a_round_trip_shows_reasoning_a_forced_call_and_speed(page, script):
    page.get_by_label("Thinking").select_option("on")
    page.get_by_label("Tool choice").select_option("get_weather")
    script(f"Hm, 天気.\n</think>\n\n{calling('Porto')}")
    reply = finished(page, send(page, "Weather?"))

    expect(reply.locator(".reasoning p")).to_have_text("Hm, 天気.")
    expect(reply.locator(".call code")).to_have_text(
        'get_weather {"city": "Porto", "unit": "celsius"}'
    )
    expect(reply.locator(".tokens pre")).to_contain_text("Hm, 天気.")
    forced = reply.locator(".tokens pre mark").all_text_contents()
    assert "get_weather" in "".join(forced)
    assert "Porto" not in "".join(forced)
    speed = rf"\d+ tokens, {len(forced)} forced · first in [\d.]+ s · [\d.]+ tokens/s"
    expect(reply.locator(".speed")).to_have_text(re.compile(speed))

    bodies = script("So.\n</think>\n\nIt is foggy.")
    reply.get_by_label("Result").fill("Fog.")
    reply.get_by_role("button", name="Send results").click()
    expect(page.locator(".reply").nth(1).locator(".content")).to_have_text("It is foggy.")
    assert [body["tool_choice"] == "auto" for body in bodies] == [False, True]
    _, called, result = bodies[-1]["messages"]
    assert called["reasoning_content"] == "Hm, 天気."
    assert (result["tool_call_id"], result["content"]) == (called["tool_calls"][0]["id"], "Fog.")


def test_enter_goes_through_the_results_of_parallel_calls_before_it_sends_them(page, script):
    page.get_by_label("Tool choice").select_option("required")
    bodies = script(calling("Porto", "Cork"))
    reply = finished(page, send(page, "Weather?"))
    first, second = reply.get_by_label("Result").all()
    expect(first).to_be_focused()
    script("Both are wet.")
    page.keyboard.type("Fog.\n")
    expect(second).to_be_focused()
    page.keyboard.press("Enter")
    reply.get_by_role("button", name="Send results").click()
    expect(second).to_be_focused()
    page.keyboard.type("Rain.\n")

    finished(page, page.locator(".reply").nth(1))
    assert [body["tool_choice"] for body in bodies] == ["required", "auto"]
    _, called, *results = bodies[-1]["messages"]
    assert [one["content"] for one in results] == ["Fog.", "Rain."]
    assert [one["tool_call_id"] for one in results] == [one["id"] for one in called["tool_calls"]]
    expect(page.get_by_label("Message")).to_be_focused()


def test_results_outlast_a_failure_and_a_call_passed_over_says_so(page, script):
    bodies = script(calling("Porto", "Cork"))
    finished(page, send(page, "Weather?"))
    first, second = page.get_by_label("Result").all()
    first.fill("Fog.")
    script("Fine.", top_p=2)
    expect(send(page, "Skip Cork.").get_by_role("alert")).to_contain_text("400: top_p")
    expect(second).to_be_editable()
    expect(second).to_have_value("")

    script("Fine.")
    finished(page, send(page, "Skip Cork."))
    expect(second).to_have_value("The call was not run.")
    shown = [("tool", "Fog."), ("tool", second.input_value()), ("user", "Skip Cork.")]
    assert said(bodies[-1])[2:] == shown


def test_a_tool_is_read_in_any_protocols_form(page, script):
    forms = [
        [{"type": "function", "function": LS}],
        [{"type": "function", **LS}],
        [{"name": "ls", "input_schema": SCHEMA}],
        [{"type": "custom", "name": "ls", "input_schema": SCHEMA}],
        {"tools": [{"name": "ls", "inputSchema": SCHEMA}]},
        LS,
    ]
    bodies = script("Hi.")
    for form in forms:
        page.get_by_label("Tools").fill(json.dumps(form))
        expect(page.locator("#choice option")).to_have_text(["auto", "required", "none", "ls"])
        finished(page, send(page, "Hello"))
    assert [body["tools"] for body in bodies] == [forms[0]] * len(forms)


def test_a_tool_that_cannot_be_read_is_explained_and_not_sent(page, script):
    bodies = script("Hi.")
    for text, cause in [
        ('[{"name": ', "not valid JSON"),
        ("[null]", "needs a name"),
        (json.dumps([{"name": "ls", "params": SCHEMA}]), 'unknown key "params"'),
        (json.dumps([LS | {"input_schema": SCHEMA}]), "Keep one"),
        (json.dumps([{"type": "web_search", "name": "find"}]), '"web_search"'),
    ]:
        page.get_by_label("Tools").fill(text)
        expect(page.locator("#tools-fault")).to_contain_text(cause)
        expect(send(page, "Hello").get_by_role("alert")).to_contain_text(cause)
    page.get_by_label("Tools").fill("[]")
    expect(page.locator("#tools-fault")).to_be_hidden()
    assert bodies == []


@pytest.mark.parametrize(
    ("text", "start", "is_red"),
    [
        (calling("Porto").removeprefix("<tool_call>\n"), "repaired missing_wrapper", False),
        (calling("Porto").replace("celsius", "kelvin"), "failed schema_breach", True),
    ],
    ids=["repaired", "failed"],
)
def test_only_a_failed_call_is_red(page, script, text, start, is_red):
    script(text, auto_constraint=False)
    item = finished(page, send(page, "Weather?")).locator(".diagnostics li").first
    expect(item).to_contain_text(start)
    colour = "node => getComputedStyle(node).color"
    red = page.locator("#tools-fault").evaluate(colour)
    assert (item.locator("code").evaluate(colour) == red) == is_red
