"""The gateway's named keys, of which only hashes are kept, and the key of the owner's own commands."""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from sparkserve import disk
from sparkserve.core.errors import InputError, suggest
from sparkserve.store import formats

OWNER, VARIABLE = "owner", "SPARKSERVE_API_KEY"  # the names under which those two keys appear in the usage
AGENT_PREFIX = "sk-agent-"
_VERSION = 1
_NAME = re.compile(r"\w[\w.@+-]{0,63}")


class Key(Struct, frozen=True, kw_only=True):
    name: str
    admin: bool = False
    models: tuple[str, ...] = ()  # empty for all
    interfaces: tuple[str, ...] = ()  # the programs whose own interface it may use
    at_once: int | None = None
    expires: float | None = None
    created: float = 0
    digest: str = ""
    agent_digest: str = ""


class _Stored(Struct):
    version: int
    keys: list[Key]


def locate_file() -> Path:
    return disk.locate_state_folder() / "gateway-keys.json"


def read_keys() -> list[Key] | None:
    """Return the keys, or None if there has never been one. A file that cannot be read raises InputError."""
    path = locate_file()
    try:
        document = msgspec.json.decode(path.read_bytes(), type=dict)
        formats.require_known(document, _VERSION, path)
        return msgspec.convert(document, _Stored).keys
    except (OSError, ValueError, msgspec.DecodeError) as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return None
        message = f"The keys in {path} cannot be read, so the gateway accepts none of them: {error}."
        raise InputError(message, "Restore the file, or delete it and add the keys again.", code="bad-keys") from None


def is_closed() -> bool:
    """Return True if the gateway needs a key, as it does from the first `key add` on."""
    with contextlib.suppress(InputError):
        return read_keys() is not None
    return True


def add_key(key: Key) -> str:
    """Store a new key, and return its secret."""
    if not _NAME.fullmatch(key.name) or key.name in (OWNER, VARIABLE):
        fix = f"Use up to 64 letters, digits and . @ + - _, other than {OWNER} and {VARIABLE}."
        raise InputError(f"A key cannot be called {key.name[:80]!r}.", fix, code="bad-name")
    secret = f"sk-spark-{secrets.token_hex(24)}"
    with _edit_keys() as keys:
        if any(each.name == key.name for each in keys):
            fix = f"To replace it, first run: sparkserve key rm {key.name}"
            raise InputError(f"There is a key called {key.name} already.", fix, code="key-exists")
        keys.append(
            structs.replace(key, digest=hash_secret(secret), agent_digest=hash_secret(derive_agent_key(secret)))
        )
    return secret


def remove_key(name: str) -> list[Key]:
    """Remove a key, and return those that are left."""
    with _edit_keys() as keys:
        if name not in (names := [each.name for each in keys]):
            fix = suggest(name, names) if names else "There is none."
            raise InputError(f"No key is called {name}.", fix, code="no-such-key")
        del keys[names.index(name)]
    return keys


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def derive_agent_key(secret: str) -> str:
    """Return a key's twin, which has its name and limits, may not manage, and does not reveal it."""
    return AGENT_PREFIX + hash_secret(f"agent {secret}")[:48]


def derive_owner_key() -> str:
    """Return the admin key of the owner's own commands. The gateway takes it only from this machine."""
    path = disk.locate_state_folder() / "owner-seed"
    if not path.exists():
        with disk.hold_lock(path):
            if not path.exists():
                disk.write(path, secrets.token_bytes(32), 0o600)
    if len(seed := path.read_bytes()) < 32:
        raise InputError(f"{path} is damaged.", "Delete it, and a new one is made.", code="bad-keys")
    return f"sk-owner-{hashlib.sha256(seed).hexdigest()[:48]}"


@contextlib.contextmanager
def _edit_keys() -> Iterator[list[Key]]:
    with disk.hold_lock(locate_file()):
        keys = read_keys() or []
        yield keys
        formats.write_state(locate_file(), _Stored(_VERSION, keys))
