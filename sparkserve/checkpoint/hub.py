"""Asks the Hub for commits, file lists and byte ranges, and words its failures."""

import contextlib
import email.utils
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import huggingface_hub.utils
import msgspec
from huggingface_hub import constants, errors, get_hf_file_metadata, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from sparkserve.checkpoint import outages
from sparkserve.checkpoint.outages import Busy, Unreachable
from sparkserve.checkpoint.reference import Repo, is_commit
from sparkserve.core import background
from sparkserve.core.checkpoint import File, Snapshot
from sparkserve.core.errors import InputError

T = TypeVar("T")

# huggingface_hub 2 moved to another HTTP library, and exports the one that it uses.
_http: Any = getattr(huggingface_hub.utils, "httpx", None) or __import__("httpx")
_FAILURES: Any = (
    _http.HTTPError,
    _http.InvalidURL,
    errors.OfflineModeIsEnabled,
    errors.FileMetadataError,
    errors.LocalEntryNotFoundError,
    msgspec.DecodeError,
)
_CONNECT_SECONDS = 3
_REPLY_SECONDS = 10

# Its telemetry makes a request of its own before ours, and on a dead network waits for it.
constants.HF_HUB_DISABLE_TELEMETRY = True


@dataclass(frozen=True)
class _Lfs:
    sha256: str


class Sibling(msgspec.Struct, rename={"name": "rfilename", "blob": "blobId"}):
    """A file of a repo, as the Hub's API lists it."""

    name: str
    size: int | None = None
    blob: str | None = None
    lfs: _Lfs | None = None


class Listing(msgspec.Struct):
    """A repo as the Hub's search gives it."""

    id: str
    downloads: int = 0
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Revision:
    sha: str
    siblings: tuple[Sibling, ...] = ()


def fetch_head(repo: Repo, patience: float | None = None) -> str:
    """Return the commit that a repo's revision names now. With `patience`, ask once and wait that many seconds."""
    return _fetch_revision(repo, patience).sha if patience else fetch_listing(repo)[0]


def fetch_listing(repo: Repo) -> tuple[str, dict[str, Sibling]]:
    """Return the commit that a repo's revision names now, and its files."""
    revision = outages.retry_while_busy(lambda: _fetch_revision(repo))
    return revision.sha, {sibling.name: sibling for sibling in revision.siblings}


def search_models(about: Repo, **query: str | int) -> list[Listing]:
    """Return one page of the Hub's search, the most downloaded first.

    `query` is as huggingface_hub's list_models sends it.
    """
    path = f"?{urlencode({**query, 'sort': 'downloads'})}"
    try:
        return outages.retry_while_busy(lambda: _fetch_json(about, path, list[Listing]))
    except InputError:
        fix = "A mirror may have none. Name the builds yourself, to compare them: sparkserve plan MODEL BUILD..."
        raise Unreachable(f"The Hub refused the search for builds of {about.id}.", fix, code="hub-error") from None


def fetch_tags(repo: Repo) -> tuple[str, ...]:
    return outages.retry_while_busy(lambda: _fetch_json(repo, f"/{repo.id}", Listing)).tags


def describe_files(repo: Repo, commit: str, siblings: Mapping[str, Sibling]) -> dict[str, File]:
    """Return the size and hash of each file, and ask the Hub for those that the listing lacks."""

    def describe(sibling: Sibling) -> File:
        digest = sibling.lfs.sha256 if sibling.lfs else sibling.blob
        if sibling.size is not None and digest:
            return File(sibling.size, digest)
        with _explain_failures(repo):  # some mirrors list only names
            found = get_hf_file_metadata(hf_hub_url(repo.id, sibling.name, revision=commit), timeout=_choose_timeout())
        return File(found.size or 0, found.etag)

    patience = outages.get_patience()
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda each: outages.retry_while_busy(lambda: describe(each), patience), siblings.values())
        return dict(zip(siblings, found, strict=True))


def stream(snapshot: Snapshot, name: str, start: int, end: int, patience: float = _REPLY_SECONDS) -> Iterator[bytes]:
    """Yield the bytes of a file on the Hub, from `start` up to `end`."""
    assert snapshot.repo
    url = hf_hub_url(snapshot.repo, name, revision=snapshot.commit)
    headers = _build_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    timeout = _http.Timeout(_choose_timeout(patience), connect=_choose_timeout())
    with (
        _explain_failures(Repo(snapshot.repo, snapshot.commit)),
        get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as reply,
    ):
        if reply.is_error:
            reply.read()
        hf_raise_for_status(reply)
        position = start if reply.status_code == 206 else 0  # a server may ignore the range
        for chunk in reply.iter_bytes():
            yield chunk[max(0, start - position) : max(0, end - position)]
            position += len(chunk)
            if position > end:
                return
        if position < end:
            raise _http.ReadError(f"{name} ended early")


def read(snapshot: Snapshot, name: str, start: int, length: int) -> bytes:
    if not length:
        return b""
    return outages.retry_while_busy(lambda: b"".join(stream(snapshot, name, start, start + length)))


def download(snapshot: Snapshot, name: str, cache_root: Path) -> None:
    """Download a file with huggingface_hub's own transfer, which can fetch what plain HTTP does not serve."""
    assert snapshot.repo
    damaged = (snapshot.folder / name).exists()
    with _explain_failures(Repo(snapshot.repo, snapshot.commit)):
        hf_hub_download(snapshot.repo, name, revision=snapshot.commit, cache_dir=cache_root, force_download=damaged)


def _choose_timeout(usual: float = _REPLY_SECONDS) -> float:
    """Return the seconds to wait for a reply: SPARKSERVE_HUB_TIMEOUT if it is set, or else `usual`."""
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(os.environ.get("SPARKSERVE_HUB_TIMEOUT", ""))) < 10**6:
            return seconds
    return usual


def _build_headers() -> dict[str, str]:
    return build_hf_headers(library_name="sparkserve")


def _fetch_revision(repo: Repo, patience: float | None = None) -> _Revision:
    path = f"/{repo.id}/revision/{quote(repo.revision or 'main', safe='')}?blobs=true"
    revision = _fetch_json(repo, path, _Revision, patience)
    with _explain_failures(repo):
        if not is_commit(revision.sha):
            raise msgspec.DecodeError("no commit")
    return revision


def _fetch_json(repo: Repo, path: str, kind: type[T], patience: float | None = None) -> T:
    with _explain_failures(repo):
        reply = _get_url(f"{constants.ENDPOINT}/api/models{path}", patience or _choose_timeout())
        hf_raise_for_status(reply)
        return msgspec.json.decode(reply.content, type=kind)


def _get_url(url: str, patience: float) -> Any:
    """GET a URL, and give up quickly on a dead network.

    Socket timeouts do not cover name look-ups, and apply per address.
    """
    connected = threading.Event()

    def trace(event: str, _: object) -> None:
        if event.endswith(("connect_tcp.complete", "send_request_headers.started")):
            connected.set()

    session = get_session()  # its first call loads certificates, which is no time spent on the network
    options: dict[str, Any] = {"headers": _build_headers(), "timeout": patience, "extensions": {"trace": trace}}
    outcome = background.start_call(lambda: session.get(url, follow_redirects=True, **options))
    outcome.add_done_callback(lambda _: connected.set())
    if not connected.wait(patience if "SPARKSERVE_HUB_TIMEOUT" in os.environ else min(patience, _CONNECT_SECONDS)):
        raise _http.ConnectError("no connection")
    return outcome.result()


def _read_asked_wait(headers: Mapping[str, str], status: int) -> float:
    """Return the seconds that a reply asks us to wait before a retry, or 0.

    `Retry-After` holds a number or a date; the Hub's own `RateLimit` is on every reply.
    """
    text = headers.get("retry-after", "").strip()
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    if date := email.utils.parsedate_tz(text):
        return max(email.utils.mktime_tz(date) - time.time(), 0)
    reset = re.search(r"\bt=(\d{1,9})", headers.get("ratelimit", ""))
    return int(reset[1]) if reset and status == 429 else 0


@contextlib.contextmanager
def _explain_failures(repo: Repo) -> Iterator[None]:
    """Turn the HTTP and Hub errors of a block into ours, each with a cause and a fix."""
    host = urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2] or "HF_ENDPOINT"
    login = "set HF_TOKEN or run: hf auth login"
    try:
        yield
    except errors.GatedRepoError:
        fix = f"Accept its terms at https://huggingface.co/{repo.id}, then {login}"
        raise InputError(f"{repo.id} is gated, and you have no access yet.", fix, code="gated") from None
    except errors.RevisionNotFoundError:
        fix = "Give a branch, a tag or a full commit from the repo's history."
        raise InputError(f"{repo.id} has no revision {repo.revision or 'main'}.", fix, code="no-revision") from None
    except errors.RemoteEntryNotFoundError as error:
        message = f"{repo} has no file {error.response.url.path.rpartition('/')[2]} on {host} (404)."
        fix = "If its history was rewritten, move the pin with: sparkserve pin --update"
        raise InputError(message, fix, code="no-such-file") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            message = f"{repo} was not found: it is no folder here, and {host} has no such repo for you ({status})."
            elsewhere = "" if "/" in repo.id else "No sparkserve.toml was found in or above this folder. "
            fix = f"Check the spelling. {elsewhere}If it is private or gated, {login}"
            raise InputError(message, fix, code="no-such-model") from None
        asked = _read_asked_wait(error.response.headers, status)
        asks = f" It asks for a wait of {asked:.0f} s." if asked else ""
        if status == 429:
            fix = f"Wait a few minutes and run this again. For a higher limit, {login}"
            message = f"{host} is rate-limiting this address (429).{asks}"
            raise Busy(message, fix, code="rate-limit", asked_seconds=asked) from None
        fix = "Try again later. Models in the cache still work with --offline."
        message = f"{host} had a server error ({status}) on {repo}.{asks}"
        if status == 408 or status >= 500:
            raise Busy(message, fix, code="hub-error", asked_seconds=asked) from None
        raise Unreachable(message, fix, code="hub-error") from None
    except _http.TimeoutException:
        fix = "Try again, or allow more seconds with SPARKSERVE_HUB_TIMEOUT. Cached models work with --offline."
        raise Unreachable(f"{host} stalled and timed out on {repo}.", fix, code="hub-stalled") from None
    except _FAILURES as error:
        message = f"Cannot reach {host} for {repo} ({error})."
        fix = "Check the network, any proxy and HF_ENDPOINT, then run this again; or give a local folder."
        raise Unreachable(message, fix, code="no-network") from None
