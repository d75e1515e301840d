"""The chat page at `/`. Its style and script are inlined, so it needs no other route."""

import base64
import functools
import hashlib
import html
import json
from importlib import resources

from starlette.requests import Request
from starlette.responses import HTMLResponse

from callwright.serve.chat.outcomes import FAILURES, REPAIRS

# Each needs only those before it.
_SCRIPTS = ("dom", "autoscroll", "client", "settings", "calls", "tokens", "reply", "chat")


async def playground(request: Request) -> HTMLResponse:
    page, policy = _page()
    return HTMLResponse(page, headers={"Content-Security-Policy": policy})


@functools.cache
def _page() -> tuple[str, str]:
    """The page, and a content security policy under which nothing else can load or run."""
    files = resources.files(__name__)
    outcomes = dict.fromkeys(REPAIRS, "repaired") | dict.fromkeys(FAILURES, "failed")
    attribute = f'data-outcomes="{html.escape(json.dumps(outcomes, sort_keys=True))}"'
    page = (files / "page.html").read_text("utf-8").replace('data-outcomes=""', attribute)
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; "
    policy += "form-action 'none'; frame-ancestors 'none'"
    scripts = [files / "js" / f"{name}.js" for name in _SCRIPTS]
    for tag, paths in (("style", [files / "page.css"]), ("script", scripts)):
        source = "\n".join(path.read_text("utf-8") for path in paths)
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return page, policy
