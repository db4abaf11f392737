"""Tells whose key a request bears. A change to the stored keys holds from the next request on."""

import contextlib
import time
from collections.abc import Callable, Sequence

from msgspec import structs

from sparkserve.core.errors import SparkserveError
from sparkserve.gateway.errors import Refusal
from sparkserve.store import gateway_keys
from sparkserve.store.gateway_keys import Key


class Keyring:
    def __init__(self, shared_secret: str | None, note_fault: Callable[[SparkserveError], None]) -> None:
        """`shared_secret` is that of SPARKSERVE_API_KEY."""
        self.is_closed = bool(shared_secret)  # it never opens again, even if the file is deleted
        self.has_named_keys = False
        self._shared = _index([_build_admin(gateway_keys.VARIABLE, shared_secret)] if shared_secret else [])
        self._by_digest = self._shared
        self._path, self._note_fault = gateway_keys.locate_file(), note_fault
        self._stamp: object = None
        self._is_unreadable = False
        self.refresh()

    def refresh(self) -> None:
        """Read the keys again if their file has changed, or could not be read before."""
        try:
            found = self._path.stat()
            stamp: object = found.st_ino, found.st_ctime_ns, found.st_size
        except OSError as error:
            stamp = error.errno
        if stamp == self._stamp and not self._is_unreadable:
            return
        try:
            keys, self._is_unreadable = gateway_keys.read_keys(), False
        except SparkserveError as error:
            if stamp != self._stamp:
                self._note_fault(error)
            keys, self._is_unreadable = [], True
        self._stamp, self._by_digest = stamp, _index(keys or []) | self._shared
        self.is_closed |= keys is not None
        self.has_named_keys = bool(keys)

    def find_key(self, secrets: Sequence[str], is_local: Callable[[], bool]) -> Key:
        """Return the key of the first secret that has one, or raise a Refusal."""
        for digest in map(gateway_keys.hash_secret, filter(None, secrets)):
            if key := self._by_digest.get(digest) or (_index_owner().get(digest) if is_local() else None):
                return _require_unexpired(key)
        if self._is_unreadable:
            message = "The gateway cannot read its keys. Its owner can see why with: sparkserve key list"
            raise Refusal(401, "keys-unreadable", message)
        raise _explain_unknown()

    def require_current(self, key: Key) -> None:
        """Raise a Refusal if a named key was removed, or has expired, since its request came."""
        self.refresh()
        if key.created and key.digest not in self._by_digest:
            raise _explain_unknown()
        _require_unexpired(key)


def _build_admin(name: str, secret: str) -> Key:
    digest, agent_digest = map(gateway_keys.hash_secret, (secret, gateway_keys.derive_agent_key(secret)))
    return Key(name=name, admin=True, digest=digest, agent_digest=agent_digest)


def _index(keys: Sequence[Key]) -> dict[str, Key]:
    agents = {key.agent_digest: structs.replace(key, admin=False, interfaces=()) for key in keys}
    return agents | {key.digest: key for key in keys}


def _index_owner() -> dict[str, Key]:
    with contextlib.suppress(SparkserveError, OSError):  # the owner's commands say what is wrong
        return _index([_build_admin(gateway_keys.OWNER, gateway_keys.derive_owner_key())])
    return {}


def _require_unexpired(key: Key) -> Key:
    if key.expires and key.expires <= time.time():
        raise Refusal(401, "invalid_api_key", f"The key {key.name} has expired. Ask the gateway's owner for a new one.")
    return key


def _explain_unknown() -> Refusal:
    message = "The gateway needs a valid key. Its owner can make one with: sparkserve key add NAME"
    return Refusal(401, "invalid_api_key", message)
