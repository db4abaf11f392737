"""Keeps another program's requests to a model away from the user's proxy."""

from collections.abc import Mapping
from urllib.parse import urlsplit


def bypass_proxy(url: str, env: Mapping[str, str]) -> dict[str, str]:
    """Return both spellings of no_proxy, with the URL's host added to those that `env` lists."""
    listed = f"{env.get('no_proxy', '')},{env.get('NO_PROXY', '')},{urlsplit(url).hostname}"
    hosts = dict.fromkeys(filter(None, map(str.strip, listed.split(","))))
    # curl and Python read the small name first, and take only a lone star. Rust's star matches no numeric address.
    return {"NO_PROXY": ",".join(hosts), "no_proxy": "*" if "*" in hosts else ",".join(hosts)}
