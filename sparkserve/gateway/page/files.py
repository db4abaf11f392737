"""Serves the page's own files. They hold no data, so that anyone may have them and reach the sign-in."""

import functools
from pathlib import Path

from aiohttp import web

from sparkserve.gateway.errors import Refusal

PAGE, FILES = "/", "/page/"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def send_file(_: web.BaseRequest, route: str, __: object) -> web.Response:
    name = "index.html" if route == PAGE else route.removeprefix(FILES)
    if (body := _read_files().get(name)) is None:
        raise Refusal(404, "no-such-route", f"The page has no file {name[:200]!r}.")
    return web.Response(body=body, content_type=_TYPES[Path(name).suffix], charset="utf-8", headers=_HEADERS)


@functools.cache
def _read_files() -> dict[str, bytes]:
    return {
        path.name: path.read_bytes() for path in Path(__file__).with_name("static").iterdir() if path.suffix in _TYPES
    }
