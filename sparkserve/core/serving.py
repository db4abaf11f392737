"""The gateway's own settings: the [serve] table of sparkserve.toml, and the options of `serve` that outrank it."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from sparkserve.core.options import drop_unset

Seconds = Annotated[float, Meta(gt=0)]


class ServeSettings(Struct, frozen=True, kw_only=True):
    host: str | None = None  # None is loopback
    port: int | None = None  # None is the first free one
    queue: int = 256
    hang_timeout: Seconds = 300
    drain_timeout: Seconds = 1800
    tls_certificate: str | None = None
    tls_key: str | None = None  # None if the certificate's file holds it
    origins: tuple[str, ...] = ()

    def override(self, **typed: str | float | None) -> "ServeSettings":
        """Return these settings with the values of a command line over them. None means that one was not given."""
        return replace(self, **drop_unset(typed))
