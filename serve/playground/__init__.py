"""The page at `/`. Its style and script are put inside it, so it needs no other route."""

import base64
import functools
import hashlib
from importlib import resources


@functools.cache
def playground() -> tuple[str, str]:
    """The page, and a content security policy under which nothing else can load or run."""
    files = resources.files(__name__)
    page = (files / "page.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; "
    policy += "form-action 'none'; frame-ancestors 'none'"
    for tag, name in (("style", "page.css"), ("script", "page.js")):
        source = (files / name).read_text("utf-8")
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return page, policy
