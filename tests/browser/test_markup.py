"""Nothing that a user or a model writes is read as HTML."""

import pytest
from playwright.sync_api import expect

from tests.browser.actions import calling, finished, send

MARKUP = "<img src=x onerror=window.ran=1><b>bold</b> &amp; <script>window.ran=1</script>"


def test_text_stays_text(page, script):
    page.get_by_label("Thinking").select_option("on")
    call = calling(MARKUP).replace("celsius", MARKUP)
    script(f"{MARKUP}\n</think>\n\n{MARKUP}\n{call}", auto_constraint=False)
    finished(page, send(page, MARKUP))
    for part in (".question", ".reasoning", ".content", ".call", ".diagnostics", ".tokens"):
        expect(page.locator(part)).to_contain_text(MARKUP[:30])
    expect(page.locator("#chat :is(img, script, b:text('bold'))")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_no_other_script_can_run(page):
    with pytest.raises(Exception, match="Content Security Policy"):
        page.add_script_tag(content="window.ran = 1")
