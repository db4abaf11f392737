"""Who may use the gateway: the API key, and the rules that keep other sites' pages out."""

import base64
import binascii
import contextlib
import hmac
import ipaddress
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from sparkserve.gateway.errors import Refusal
from sparkserve.runtime.api_key import KEY_VARIABLE

# No site can own a name with one of these endings.
_LOCAL_DOMAINS = (".local", ".lan", ".internal", ".localhost", ".localdomain", ".home.arpa", ".ts.net")


def require_access(headers: Mapping[str, str], method: str, key: str | None, *, is_private: bool) -> None:
    """Raise unless a request has the key, or no key is needed and it cannot come from another site's page.

    `is_private` marks a page that shows logs.
    """
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if key and any(_is_key(each.strip(), key) for each in (credentials, headers.get("x-api-key", ""))):
        return
    # A browser sends a password by itself, to any site that asks. So a password does not prove whose page is asking.
    if key and not (scheme.lower() == "basic" and _is_key(_read_password(credentials), key)):
        raise Refusal(401, "invalid_api_key", f"Give the key that the gateway has in {KEY_VARIABLE}.")
    host, origin = headers.get("host", ""), headers.get("origin")
    is_foreign = origin is not None and origin.partition("://")[2] != host
    if is_foreign or (method == "POST" and headers.get("sec-fetch-site") in ("cross-site", "same-site")):
        raise Refusal(
            403, "cross-site", f"Another site's page may use the gateway only with the key of {KEY_VARIABLE}."
        )
    if key:
        return
    # A site can point its own name at this machine, and its page then passes for one of ours. A browser names the
    # page's origin in a POST, but not in a GET.
    name = _read_name(host)
    is_safe = False if origin or is_private else method == "POST" or "." not in name or name.endswith(_LOCAL_DOMAINS)
    if not is_safe and not _is_own_name(name):
        message = f"Reach the gateway by its address or this machine's own name, or give it a key in {KEY_VARIABLE}."
        raise Refusal(403, "unknown-host", message)


def _is_key(given: str, key: str) -> bool:
    return hmac.compare_digest(given.encode(), key.encode())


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
