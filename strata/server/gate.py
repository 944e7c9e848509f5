"""Who may ask. With no key, only the user's own programs: a web page must not reach the model."""

import hashlib
import hmac
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from strata.server.failure import Failure
from strata.server.relay import error_response


class Gate:
    def __init__(self, app: ASGIApp, *, api_key: str | None, host: str) -> None:
        self._app = app
        self._digest = None if api_key is None else _digest(api_key.encode())
        self._host = host.lower()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._refusal(scope) if scope["type"] == "http" else None
        await (error_response(scope, failure) if failure else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Failure | None:
        headers = Headers(scope=scope)
        if self._digest is not None:
            if scope["path"] == "/health" or _has_key(headers, self._digest):
                return None
            message = "the API key is missing or wrong: send it as a Bearer token or in x-api-key"
            return Failure(401, message, "invalid_api_key", {"www-authenticate": "Bearer"})
        host = headers.get("host", "")
        if not self._is_own(host, scope["server"][0]):
            return _foreign("Host")
        if any(origin != f"http://{host}" for origin in headers.getlist("origin")):
            return _foreign("Origin")
        return None

    def _is_own(self, host: str, reached_at: str) -> bool:
        """Any other name may be a stranger's, pointed at this machine (DNS rebinding)."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return name in (self._host, reached_at) or is_loopback(name)


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False


def _has_key(headers: Headers, digest: bytes) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any(hmac.compare_digest(_digest(key.encode("latin-1")), digest) for key in offered)


def _digest(key: bytes) -> bytes:
    """Digests are equally long, so comparing them does not even tell the key's length."""
    return hashlib.sha256(key).digest()


def _foreign(header: str) -> Failure:
    message = f"the {header} header is foreign; to allow that, start the server with --api-key"
    return Failure(403, message, "forbidden")
