"""Who may ask: bearer tokens, and guards against other sites' pages."""

import hashlib
import hmac
import ipaddress
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from service.problems import Problem, ProblemError, problem_error
from service.settings import Settings

_bearer = HTTPBearer(auto_error=False, description="Needed if the server has EAVES_TOKENS")


async def authorize(
    request: Request, credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> str:
    """The owner of the request's jobs: the digest of its token, or nothing on a server without tokens."""
    settings: Settings = request.app.state.manager.settings
    if request.method not in ("GET", "HEAD") and _is_cross_site(request):
        raise problem_error(403, "a page of another site may not send this request")
    if not settings.accepted_tokens:
        _check_host(request.headers.get("host", ""), settings.allowed_hosts)
        return ""
    # Digests have one length, and all are compared, so the time taken tells nothing about any token.
    given = _digest(credentials.credentials.encode("latin-1") if credentials else b"")
    if not sum(hmac.compare_digest(given, _digest(token.encode())) for token in settings.accepted_tokens):
        cause = "the token is not one of this server's" if credentials else "this server needs a token"
        problem = Problem.plain(401, f"{cause}: send `Authorization: Bearer TOKEN`, or set EAVES_TOKEN for the client")
        raise ProblemError(problem, {"WWW-Authenticate": "Bearer"})
    return given


Owner = Annotated[str, Depends(authorize)]


def _digest(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


def _is_cross_site(request: Request) -> bool:
    """Browsers set both headers and pages cannot. Over plain HTTP to another machine they send only Origin."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != request.headers.get("host", "").lower()


def _check_host(host: str, allowed: tuple[str, ...]) -> None:
    """A site that points its own name at this machine is same-origin, but it cannot hide that name."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if "." in name and not name.endswith(".localhost") and name not in map(str.lower, allowed):
            ipaddress.ip_address(name)
    except ValueError:
        raise problem_error(
            403, f"without EAVES_TOKENS, this server answers to {host!r:.200} only if EAVES_ALLOWED_HOSTS has that name"
        ) from None
