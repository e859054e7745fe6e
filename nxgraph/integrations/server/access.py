"""Who may use the server."""

import hashlib
import hmac
import ipaddress
import os
import re
from collections.abc import Iterable

from starlette.requests import Request

from nxgraph.errors import Error
from nxgraph.integrations.server.errors import ApiError

KEYS_VARIABLE = "NXGRAPH_API_KEY"


def read_keys(keys: str | Iterable[str] | None = None) -> list[str]:
    """The checked keys from a list, from a string with commas between them, or else from the environment."""
    name = "keys"
    if keys is None:
        name, keys = KEYS_VARIABLE, os.environ.get(KEYS_VARIABLE, ())
    if isinstance(keys, str):
        keys = [key.strip() for key in keys.split(",") if key.strip()]
        if not keys:
            raise Error(f"{name} is set but holds no key")
    keys = list(keys)
    if not all(isinstance(key, str) and re.fullmatch("[!-~]+", key) for key in keys):
        raise Error(f"each key in {name} must be printable ASCII with no spaces")
    return keys


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _host_name(authority: str) -> str:
    """The name or address in a Host header, without its port."""
    found = re.fullmatch(r"(?:\[(.*)\]|([^:]*))(?::\d*)?", authority.lower())
    return (found[1] or found[2] or "") if found else authority.lower()


class Access:
    """With keys, a request needs one. Without, it must come from a program on this machine."""

    def __init__(
        self, keys: str | Iterable[str] | None, allowed_hosts: Iterable[str], allow_unauthenticated: bool
    ) -> None:
        self._digests = [hashlib.sha256(key.encode()).digest() for key in read_keys(keys)]
        self._hosts = set(
            map(_host_name, [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts)
        )
        self._is_open = allow_unauthenticated

    async def check(self, request: Request) -> None:
        """Raise unless the request is allowed. `request.state.caller` then tells one key from another."""
        if self._digests:
            request.state.caller = self._key_digest(request).hex()
        else:
            self._check_source(request)
            request.state.caller = ""

    def _key_digest(self, request: Request) -> bytes:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode()).digest()
        matches = sum(hmac.compare_digest(digest, known) for known in self._digests)
        if scheme.lower() != "bearer" or not matches:
            raise ApiError(
                "send a valid API key, as 'Authorization: Bearer KEY'",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return digest

    def _check_source(self, request: Request) -> None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        is_known = is_loopback(name := _host_name(host)) or name in self._hosts
        # A web page can point its own name at this machine, so an Origin that equals the Host is not enough.
        if origin is not None and not (is_known and origin.partition("://")[2] == host):
            whom = "web pages"
        elif not is_known and (self._hosts or not self._is_open):
            whom = "requests for this host name"
        elif request.client and not is_loopback(request.client.host) and not self._is_open:
            whom = "other machines"
        else:
            return
        raise ApiError(f"without keys in {KEYS_VARIABLE}, this server does not answer {whom}", status=403)
