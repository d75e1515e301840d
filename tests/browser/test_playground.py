import json
import re

import pytest
from playwright.sync_api import expect

from callwright.toolcalls import Call
from callwright.toolcalls.dialects import QWEN_XML
from tests.browser.conftest import KEY
from tests.servers import metrics_of, wait_until

CALL = QWEN_XML.write([Call("get_weather", {"city": "Porto", "unit": "celsius"})])
MARKUP = "<img src=x onerror=window.ran=1><b>bold</b> &amp; <script>window.ran=1</script>"


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".reply").last


def finished(page, reply):
    expect(reply.locator(".speed")).to_contain_text("prompt of")
    expect(page.locator("#send")).to_be_visible()
    return reply


def test_the_page_asks_for_the_key_and_keeps_the_question(page, model):
    expect(page.get_by_role("status")).to_have_text("Enter this server's API key.")
    expect(send(page, "Hello").get_by_role("alert")).to_contain_text("401: the API key")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("API key").blur()
    expect(page.get_by_role("status")).to_have_text(f"{model} · float32 · cpu · qwen_xml")


def test_a_round_trip_shows_reasoning_a_forced_call_and_speed(page, script):
    page.get_by_label("Thinking").select_option("on")
    page.get_by_label("Tool choice").select_option("get_weather")
    script(f"Hm, 天気.\n</think>\n\n{CALL}")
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

    page.get_by_label("Tool choice").select_option("auto")
    bodies = script("So.\n</think>\n\nIt is foggy.")
    reply.get_by_label("Result").fill("Fog.")
    reply.get_by_role("button", name="Send results").click()
    expect(page.locator(".reply").nth(1).locator(".content")).to_have_text("It is foggy.")
    _, called, result = bodies[-1]["messages"]
    assert called["reasoning_content"] == "Hm, 天気."
    assert (result["tool_call_id"], result["content"]) == (called["tool_calls"][0]["id"], "Fog.")


def test_edited_tools_are_offered_and_sent(page, script):
    page.get_by_label("Tools").fill('[{"name": ')
    expect(page.locator("#tools-fault")).to_contain_text("JSON")
    page.get_by_label("Tools").fill(json.dumps([{"type": "function", "function": {"name": "ls"}}]))
    expect(page.locator("#tools-fault")).to_be_hidden()
    expect(page.locator("#choice option")).to_have_text(["auto", "required", "none", "ls"])
    script("<function=ls>\n</function>")
    reply = finished(page, send(page, "List."))
    expect(reply.locator(".call code")).to_have_text("ls {}")
    expect(reply.locator(".diagnostics code").first).to_have_text("missing_wrapper")


def test_a_chat_needs_no_tools_and_a_new_one_forgets_the_last(page, script):
    page.get_by_label("Tools").fill("")
    bodies = script("Hi.")
    for text in ("One", "Two"):
        expect(finished(page, send(page, text)).locator(".content")).to_have_text("Hi.")
    page.get_by_role("button", name="New chat").click()
    finished(page, send(page, "Three"))
    assert [len(body["messages"]) for body in bodies] == [1, 3, 1]
    expect(page.locator(".reply")).to_have_count(1)


def test_text_stays_text(page, script):
    page.get_by_label("Thinking").select_option("on")
    call = CALL.replace("Porto", MARKUP).replace("celsius", MARKUP)
    script(f"{MARKUP}\n</think>\n\n{MARKUP}\n{call}", auto_constraint=False)
    finished(page, send(page, MARKUP))
    for part in (".question", ".reasoning", ".content", ".call", ".diagnostics", ".tokens"):
        expect(page.locator(part)).to_contain_text(MARKUP[:30])
    expect(page.locator("#chat :is(img, script, b:text('bold'))")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_no_other_script_can_run(page):
    with pytest.raises(Exception, match="Content Security Policy"):
        page.add_script_tag(content="window.ran = 1")


def test_stop_cancels_the_request(page, script, url):
    def running():
        return metrics_of(url, headers={"x-api-key": KEY})["running_requests"]

    page.get_by_label("Max tokens").fill("30000")
    script("On and on", ignore_eos=True)
    reply = send(page, "Go")
    expect(reply.locator(".content")).to_contain_text("On and on")
    assert running() == 1
    page.get_by_role("button", name="Stop").click()
    expect(reply.get_by_role("alert")).to_have_text("Stopped.")
    wait_until(lambda: running() == 0, seconds=10)
