"""What is on screen is what the model gets, after a stop or a failure too."""

import contextlib

from playwright.sync_api import expect

from tests.browser.actions import (
    HEADERS,
    KEY,
    finished,
    load_of,
    said,
    send,
    start_endless_reply,
    stop,
)
from tests.serve.server.clients import CHAT, endless, sent
from tests.servers import wait_until


@contextlib.contextmanager
def occupied(url, places):
    """Other clients take the batch's one place, and then the queue's."""
    wait_until(lambda: load_of(url) == (0, 0))
    with contextlib.ExitStack() as stack:
        for _ in range(places):
            body = endless() | {"max_tokens": 30_000}
            stack.enter_context(contextlib.closing(sent(url, CHAT, body, HEADERS)))
        wait_until(lambda: load_of(url) == (1, places - 1))
        yield
    wait_until(lambda: load_of(url) == (0, 0))


def test_a_chat_needs_no_tools_and_a_new_one_forgets_the_last(page, script):
    page.get_by_label("Tools").fill("")
    bodies = script("Hi.")
    for text in ("One", "Two"):
        expect(finished(page, send(page, text)).locator(".content")).to_have_text("Hi.")
    page.get_by_role("button", name="New chat").click()
    finished(page, send(page, "Three"))
    assert [len(body["messages"]) for body in bodies] == [1, 3, 1]
    expect(page.locator(".reply")).to_have_count(1)


def test_stop_cancels_the_request_and_the_stopped_turn_is_sent_on(page, script, url):
    stopped = start_endless_reply(page, script)
    assert load_of(url) == (1, 0)
    stop(page)
    wait_until(lambda: load_of(url) == (0, 0), seconds=10)
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.get_by_label("Message")).to_have_value("")
    shown, bodies = stopped.locator(".content").text_content(), script("Done.")
    finished(page, send(page, "Go on"))
    assert said(bodies[-1]) == [("user", "Go"), ("assistant", shown), ("user", "Go on")]


def test_a_reply_that_breaks_off_is_sent_as_far_as_it_came(page, script):
    chunk = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    page.route("**/chat/completions", lambda route: route.fulfill(body=chunk), times=1)
    expect(send(page, "One").get_by_role("alert")).to_contain_text("connection closed")
    bodies = script("Done.")
    finished(page, send(page, "Two"))
    assert said(bodies[-1]) == [("user", "One"), ("assistant", "Half"), ("user", "Two")]


def test_a_question_stopped_in_the_queue_goes_back_to_the_box_until_a_new_chat(page, script, url):
    script("Hi.")
    with occupied(url, 1):
        send(page, "Hello")
        expect(page.locator(".speed")).to_have_text("Waiting for the first token")
        stop(page)
    expect(page.locator(".question")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("Hello")
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_label("Message")).to_have_value("")


def test_a_new_chat_ends_a_running_reply_and_keeps_a_draft(page, script, url):
    start_endless_reply(page, script)
    page.get_by_label("Message").fill("Next")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#chat > *")).to_have_count(0)
    wait_until(lambda: load_of(url) == (0, 0), seconds=10)
    bodies = script("Hi.")
    page.keyboard.press("Enter")
    finished(page, page.locator(".reply"))
    assert said(bodies[-1]) == [("user", "Next")]


def test_a_full_queue_is_explained_and_the_question_is_sent_once(page, script, url):
    bodies = script("Hi.")
    with occupied(url, 2):
        expect(send(page, "Hello").get_by_role("alert")).to_contain_text("The server is busy")
    page.keyboard.press("Enter")
    finished(page, page.locator(".reply"))
    assert said(bodies[-1]) == [("user", "Hello")]
    expect(page.locator(".question")).to_have_text(["Hello"])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_missing_key_and_a_wrong_one_are_told_apart(page, model):
    expect(page.get_by_role("status")).to_have_text("Enter this server's API key.")
    for key, words in [("", "Enter"), ("guest", "is wrong"), ("ключ", "character")]:
        page.get_by_label("API key").fill(key)
        expect(send(page, "Hello").get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_role("status")).to_contain_text(words)
        expect(page.get_by_label("Message")).to_have_value("Hello")
    page.get_by_label("API key").fill(f" {KEY} ")
    page.get_by_label("API key").blur()
    expect(page.get_by_role("status")).to_have_text(f"{model} · float32 · cpu · qwen_xml")


def test_a_setting_that_is_no_number_is_named(page, script):
    bodies = script("Hi.")
    page.get_by_label("Temperature").press_sequentially("1e")
    expect(send(page, "Hello").get_by_role("alert")).to_have_text("Temperature is not a number.")
    assert bodies == []
