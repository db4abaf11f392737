"""Loads the certificate that the [serve] table names."""

import ssl
from pathlib import Path

from sparkserve.core.errors import InputError
from sparkserve.core.serving import ServeSettings


def load_context(settings: ServeSettings, folder: Path) -> ssl.SSLContext | None:
    """Return the gateway's TLS settings, or None if it has no certificate. Paths start at `folder`."""
    fix = "In [serve], give `tls_certificate` and `tls_key` as PEM files that belong together, with no passphrase."
    if not settings.tls_certificate:
        if settings.tls_key:
            raise InputError("[serve] has a TLS key but no certificate.", fix, code="bad-certificate")
        return None
    names = settings.tls_certificate, settings.tls_key or settings.tls_certificate
    certificate, key = (folder / Path(name).expanduser() for name in names)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")  # or else OpenSSL would ask at the terminal
    except OSError as error:
        message = f"The certificate {certificate} cannot be used with the key {key}: {error.strerror}."
        raise InputError(message, fix, code="bad-certificate") from None
    return context
