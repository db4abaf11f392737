"""Who may do what at the gateway: the rules of its routes, and those that keep other sites' pages out."""

import base64
import binascii
import contextlib
import enum
import ipaddress
import socket
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from aiohttp import web
from msgspec import Struct

from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.keyring import Keyring
from sparkserve.gateway.listener import is_own_address
from sparkserve.store.gateway_keys import Key

# No site can own a name with one of these endings.
_LOCAL_DOMAINS = (".local", ".lan", ".internal", ".localhost", ".localdomain", ".home.arpa", ".ts.net")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_NO_KEY = Key(name="")


class AccessRule(enum.Enum):
    """Whom a route is for."""

    OPEN = "everyone"
    USE = "any key; with no keys, everyone"
    VIEW = "as USE, for what a browser shows: with no keys, it must come by this machine's own name"
    WATCH = "an admin key; with no keys, everyone"
    MANAGE = "an admin key; with no keys, this machine"


class Caller(Struct, frozen=True):
    key: Key = _NO_KEY
    may_manage: bool = False
    turn: str | None = None  # its name in queues and quotas, or None where there are no named keys to share them


class Gatekeeper:
    def __init__(self, keyring: Keyring, origins: Collection[str]) -> None:
        """`origins` are the sites whose pages may use the models."""
        self.keyring, self._origins = keyring, {origin.lower().rstrip("/") for origin in origins}

    def admit(self, request: web.BaseRequest, rule: AccessRule) -> Caller:
        """Return who sends a request, or raise a Refusal if the rule keeps them out."""
        if rule is AccessRule.OPEN:
            return Caller()
        self.keyring.refresh()
        if not self.keyring.is_closed:
            return self._admit_without_keys(request, rule)
        headers = request.headers
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        is_password = scheme.lower() == "basic"
        secret = _read_password(credentials) if is_password else credentials.strip()
        key = self.keyring.find_key((secret, headers.get("x-api-key", "").strip()), lambda: _is_local(request))
        # A browser sends a password by itself, to any site that asks, so that does not prove whose page is asking.
        if is_password and _is_cross_site(request):
            raise _explain_cross_site()
        if rule in (AccessRule.WATCH, AccessRule.MANAGE) and not key.admin:
            raise Refusal(403, "not-admin", "This needs an admin key. The gateway's owner can make one with --admin.")
        return Caller(key, key.admin, key.name if self.keyring.has_named_keys else None)

    def build_origin_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Return the headers that let a listed site's page read an answer, or none."""
        if not self._origins or (origin := headers.get("origin", "")) not in self._origins:
            return {}
        return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*", "Vary": "Origin"}

    def answer_preflight(self, request: web.BaseRequest) -> web.Response:
        """Tell a browser whether a page may send a request. It asks without the key."""
        if not self.build_origin_headers(request.headers):
            raise _explain_cross_site()
        allowed = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": request.headers.get("access-control-request-headers", ""),
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=allowed)

    def _admit_without_keys(self, request: web.BaseRequest, rule: AccessRule) -> Caller:
        origin, name = request.headers.get("origin"), _read_name(request.headers.get("host", ""))
        if rule is AccessRule.USE and origin in self._origins:
            return Caller()
        if _is_cross_site(request):
            raise _explain_cross_site()
        # A site can point its own name at this machine, and its page then passes for one of ours. A browser names the
        # page's origin in a POST, but not in a GET.
        is_plain_name = rule in (AccessRule.USE, AccessRule.WATCH) and (
            "." not in name or name.endswith(_LOCAL_DOMAINS)
        )
        if (origin or not (request.method == "POST" or is_plain_name)) and not _is_own_name(name):
            message = (
                "Reach the gateway by its address or this machine's own name, or run there: sparkserve key add NAME"
            )
            raise Refusal(403, "unknown-host", message)
        is_local = rule is not AccessRule.USE and _is_local(request)
        if rule is AccessRule.MANAGE and not is_local:
            message = "From another machine this needs an admin key. Make one with: sparkserve key add NAME --admin"
            raise Refusal(403, "not-local", message)
        return Caller(may_manage=is_local)


def require_interface(caller: Caller, name: str) -> None:
    """Refuse a caller who may not use this program's own interface, since that may run code as the owner."""
    if not caller.may_manage and name not in caller.key.interfaces:
        message = (
            f"The interface of {name} needs an admin key, or one made with: sparkserve key add NAME --interface {name}"
        )
        raise Refusal(403, "not-granted", message)


def _is_local(request: web.BaseRequest) -> bool:
    """Return True if a request comes from this machine, and no proxy says that it passed it on."""
    if not (transport := request.transport) or any(name in request.headers for name in _PROXY_HEADERS):
        return False
    return is_own_address(transport.get_extra_info("peername"), transport.get_extra_info("sockname"))


def _is_cross_site(request: web.BaseRequest) -> bool:
    headers, origin = request.headers, request.headers.get("origin")
    if origin is not None and origin.partition("://")[2] != headers.get("host", ""):
        return True
    return request.method == "POST" and headers.get("sec-fetch-site") in ("cross-site", "same-site")


def _explain_cross_site() -> Refusal:
    message = "Another site's page may use the models only if it is among the `origins` of the [serve] table."
    return Refusal(403, "cross-site", message)


def _read_password(credentials: str) -> str:
    with contextlib.suppress(binascii.Error, ValueError):
        return base64.b64decode(credentials).decode().partition(":")[2]
    return ""


def _read_name(host: str) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(f"//{host}").hostname or ""
    return host


def _is_own_name(name: str) -> bool:
    own = socket.gethostname().lower()
    with contextlib.suppress(ValueError):
        return name in ("localhost", own, f"{own}.local") or bool(ipaddress.ip_address(name))
    return False
