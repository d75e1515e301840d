"""What a user does on the page."""

from playwright.sync_api import expect

from callwright.toolcalls import Call
from callwright.toolcalls.dialects import QWEN_XML
from tests.servers import metrics_of

KEY = "open-sesame"
HEADERS = {"x-api-key": KEY}


def calling(*cities):
    return QWEN_XML.write([Call("get_weather", {"city": one, "unit": "celsius"}) for one in cities])


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".reply").last


def finished(page, reply):
    expect(reply.locator(".speed")).to_contain_text("prompt of")
    expect(page.locator("#send")).to_be_enabled()
    return reply


def start_endless_reply(page, script, text="On and on"):
    """After the text, the model repeats its last token until it is stopped."""
    page.get_by_label("Max tokens").fill("30000")
    script(text, is_endless=True)
    reply = send(page, "Go")
    expect(reply.locator(".tokens pre")).to_contain_text(text)
    return reply


def stop(page):
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("alert").last).to_have_text("Stopped.")


def said(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


def load_of(url):
    metrics = metrics_of(url, headers=HEADERS)
    return metrics["running_requests"], metrics["waiting_requests"]
