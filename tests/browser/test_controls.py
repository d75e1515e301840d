"""The page by mouse, touch and keyboard, on a desktop and on a phone."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.actions import calling, finished, send, start_endless_reply, stop

BELOW = "node => node.scrollHeight - node.scrollTop - node.clientHeight"


def test_a_tokens_probability_shows_by_touch_and_by_keyboard(page, script):
    page.get_by_label("Tool choice").select_option("get_weather")
    script(calling("Porto"))
    reply = finished(page, send(page, "Weather?"))
    tokens, readout = reply.locator(".tokens pre > *"), reply.locator(".probability")
    expect(readout).to_contain_text("to see its probability")
    tokens.first.tap()
    expect(readout).to_have_text(re.compile(r'gave "<tool_call>" [\d.e-]+%, and it was forced'))
    page.keyboard.press("ArrowRight")
    expect(tokens.nth(1)).to_have_class("selected")
    page.get_by_label("Message").focus()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("End")
    expect(readout).to_contain_text('"<|im_end|>"')


def test_tokens_are_coloured_by_what_a_processor_emits(page, script):
    page.get_by_label("Processors").fill('{"confidence": {"least": 0}}')
    page.locator("#temperature").fill("0")  # a scripted reply would be certain of every token
    page.locator("#limit").fill("8")
    reply = finished(page, send(page, "Hi"))
    tokens, choice = reply.locator(".tokens pre > *"), reply.get_by_label("Colour by")
    colours = "nodes => [...new Set(nodes.map(node => node.style.background))]"
    expect(choice).to_have_value("confidence.token")
    assert len(tokens.evaluate_all(colours)) > 1
    reply.locator(".tokens pre").press("Home")
    expect(reply.locator(".probability")).to_contain_text("confidence.window is")
    choice.select_option("")
    assert tokens.evaluate_all(colours) == [""]


@pytest.mark.parametrize("part", ["#chat", ".tokens pre"])
def test_scrolling_up_a_little_holds_until_the_reader_is_back_at_the_end(page, script, part):
    def grow():
        count = page.locator(".tokens pre > *").count()
        expect(page.locator(".tokens pre > *").nth(count + 100)).to_be_attached()

    start_endless_reply(page, script, "A line.\n" * 50 + "And so")
    node = page.locator(part)
    grow()
    node.evaluate("node => { node.scrollTop -= 10 }")
    top = node.evaluate("node => node.scrollTop")
    grow()
    assert node.evaluate("node => node.scrollTop") == top
    node.evaluate("node => { node.scrollTop = node.scrollHeight }")
    top = node.evaluate("node => node.scrollTop")
    while node.evaluate("node => node.scrollTop") < top + 30:
        assert node.evaluate(BELOW) < 300
        grow()


def test_a_turn_of_the_wheel_is_not_undone(page, script):
    start_endless_reply(page, script, "A line.\n" * 50 + "And so")
    page.mouse.move(800, 100)
    page.mouse.wheel(0, -20)
    page.wait_for_timeout(500)
    assert page.locator("#chat").evaluate(BELOW) >= 20


def test_a_double_click_neither_stops_nor_sends(page, script):
    page.get_by_label("Max tokens").fill("30000")
    bodies, box = script("On and on", is_endless=True), page.get_by_label("Message")
    box.fill("Go")
    page.locator("#send").dblclick(delay=60)
    expect(page.locator(".content")).to_contain_text("On and on")
    expect(box).to_be_focused()
    box.fill("A draft")
    page.locator("#stop").dblclick(delay=60)
    expect(page.get_by_role("alert")).to_have_text("Stopped.")
    expect(box).to_be_focused()
    expect(box).to_have_value("A draft")
    assert len(bodies) == 1


@pytest.mark.parametrize("size", [(360, 640), (320, 480), (640, 360), (800, 360)], ids=str)
def test_the_message_box_stays_on_a_small_screen(page, script, size):
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    page.evaluate("scrollTo(0, 0)")
    expect(page.locator("#composer")).to_be_in_viewport(ratio=1)
    start_endless_reply(page, script, "x" * 200)
    page.evaluate("scrollTo(0, 0)")
    expect(page.locator("#composer")).to_be_in_viewport(ratio=1)
    stop(page)
    for part in ("html", "#chat"):
        assert page.locator(part).evaluate("node => node.scrollWidth <= node.clientWidth")


def test_a_phone_has_links_to_the_settings_and_back(page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.get_by_role("link", name="Settings").tap()
    expect(page.get_by_label("API key")).to_be_in_viewport()
    page.get_by_role("link", name="Back to the chat").tap()
    expect(page.locator("#composer")).to_be_in_viewport(ratio=1)
