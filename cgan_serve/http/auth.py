"""Authorization: the API key, and without one, protection from web pages on other sites."""

import hmac
from dataclasses import dataclass, field
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request

from cgan_base.errors import InputError


@dataclass(frozen=True, kw_only=True)
class AccessPolicy:
    key: bytes | None = field(default=None, repr=False)
    local_only: bool = False
    """Reject host names that are not local. A web page could otherwise read the images through DNS rebinding."""

    @classmethod
    def resolve(cls, address: str, key: str | None, no_auth: bool) -> "AccessPolicy":
        """Return the policy for a server at the IP `address`. `key` is CGAN_API_KEY, which no message may contain."""
        key = None if key is None else key.strip()
        if no_auth:
            if key:
                raise InputError("CGAN_API_KEY is set and --no-auth is passed. Remove one of them.")
            return cls()
        if key is None:
            if not ip_address(address).is_loopback:
                raise InputError(f"{address} is reachable from other machines. Set CGAN_API_KEY, or pass --no-auth.")
            return cls(local_only=True)
        if not key:
            raise InputError("CGAN_API_KEY is empty. Set it to a secret, or unset it.")
        if not (key.isascii() and key.isprintable()):
            raise InputError("CGAN_API_KEY must be printable ASCII, so that clients can send it in a header.")
        return cls(key=key.encode())

    def authorize_request(self, request: Request) -> None:
        """Raise 401 or 403 unless `request` is allowed."""
        if self.key is not None:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode("latin-1"), self.key):
                message = "The API key is missing or wrong. Send the header Authorization: Bearer KEY."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        elif _is_cross_site(request.headers):
            raise HTTPException(
                403,
                "Without a key, this server rejects requests from web pages on other sites. "
                "Start it with CGAN_API_KEY, or have your proxy pass the Host or X-Forwarded-Host header.",
            )
        elif self.local_only and not _is_local_host(request.headers.get("host", "localhost")):
            raise HTTPException(
                403,
                "Without a key, this server accepts only localhost or a loopback address as Host. "
                "Behind a proxy, start it with CGAN_API_KEY or --no-auth.",
            )


def _is_cross_site(headers: Headers) -> bool:
    """Whether a browser sent the request for a page on another site. Scripts cannot set these headers.

    Browsers send Sec-Fetch-Site only to HTTPS and loopback URLs. Otherwise Origin or Referer identifies the page.
    """
    if site := headers.get("sec-fetch-site"):
        return site == "cross-site"
    if not (page_url := headers.get("origin") or headers.get("referer")):
        return False
    host = headers.get("x-forwarded-host", headers.get("host", "")).partition(",")[0]
    try:
        return urlsplit(page_url).hostname != urlsplit(f"//{host}").hostname
    except ValueError:
        return True


@lru_cache(16)
def _is_local_host(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False
