"""Checks the API key, and refuses requests from web pages of other origins."""

import ipaddress
import re

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from callwright.serve.api.common.errors import error_response
from callwright.serve.api.keys import OWNER, ApiKeys
from callwright.serve.options import ServerOptions

_PUBLIC_PATHS = ("/", "/health")


class AccessMiddleware:
    def __init__(self, app: ASGIApp, options: ServerOptions, keys: ApiKeys) -> None:
        self._app, self._origins = app, options.allow_origin
        self._keys = keys if options.has_keys else None
        self._public = [*_PUBLIC_PATHS, *["/metrics"] * options.public_metrics]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in self._public:
            request = Request(scope)
            if refusal := self._refusal(request):
                app = await error_response(request, refusal)
        await app(scope, receive, send)

    def _refusal(self, request: Request) -> HTTPException | None:
        if not self._allows_origin(request):
            origin = request.headers["origin"]
            return HTTPException(403, f"pages of {origin} may not call here; see --allow-origin")
        request.state.stats.client = self._client(request)
        if request.state.stats.client is None:
            message = "the API key is missing or wrong; send it as a bearer token or in x-api-key"
            return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return None

    def _client(self, request: Request) -> str | None:
        if self._keys is None:
            return OWNER
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        return next(filter(None, (self._keys.client_of(one.strip()) for one in given)), None)

    def _allows_origin(self, request: Request) -> bool:
        """Browsers send a simple POST with no preflight, so CORS alone would not stop it."""
        headers = request.headers
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins:
            return True
        authority = origin.partition("://")[2]
        if self._keys is None and is_loopback((request.scope.get("server") or [""])[0]):
            # DNS rebinding lets any site point its name at loopback and pass as the same origin.
            name = re.sub(r":\d*$", "", authority).strip("[]")
            if not is_loopback(name):
                return False
        # A proxy may have rewritten the Host header, so the browser's own verdict counts too.
        return authority == headers.get("host") or headers.get("sec-fetch-site") == "same-origin"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
