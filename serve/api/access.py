"""Who may use the server: the API key, and pages of other origins."""

import hashlib
import hmac
import ipaddress

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from callwright.serve.api.common.wire import error_response
from callwright.serve.server_options import ServerOptions

_OPEN_TO_ALL = ("/", "/health")


class Access:
    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._origins = app, options.allow_origin
        self._key = None if options.api_key is None else _digest(options.api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _OPEN_TO_ALL:
            request = Request(scope)
            if refusal := self._refusal(request):
                app = await error_response(request, refusal)
        await app(scope, receive, send)

    def _refusal(self, request: Request) -> HTTPException | None:
        if not self._allows_origin(request):
            origin = request.headers["origin"]
            return HTTPException(403, f"pages of {origin} may not call here; see --allow-origin")
        if not self._has_key(request):
            message = "the API key is missing or wrong; send it as a bearer token or in x-api-key"
            return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return None

    def _has_key(self, request: Request) -> bool:
        if self._key is None:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        return any(hmac.compare_digest(_digest(one.strip()), self._key) for one in given)

    def _allows_origin(self, request: Request) -> bool:
        """A browser sends a simple POST without asking first, so CORS alone would let it run."""
        headers = request.headers
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins:
            return True
        place = origin.partition("://")[2]
        if self._key is None and is_loopback((request.scope.get("server") or [""])[0]):
            # Any site can point its own name at loopback, and so look like the same origin.
            name = place[1:].partition("]")[0] if place[:1] == "[" else place.partition(":")[0]
            if not is_loopback(name):
                return False
        # A proxy may have replaced the host.
        return place == headers.get("host") or headers.get("sec-fetch-site") == "same-origin"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(key: str) -> bytes:
    """Digests have one length, so that comparing them does not tell the key's."""
    return hashlib.sha256(key.encode()).digest()
