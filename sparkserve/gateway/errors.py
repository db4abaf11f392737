"""The gateway's own errors, in the format of the API that the client speaks."""

import json
import math
from typing import Self

from sparkserve.core.errors import SparkserveError
from sparkserve.engines import routes

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, *, retry_seconds: float | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.retry_seconds = status, code, message, retry_seconds

    @classmethod
    def from_failure(cls, error: SparkserveError, *, status: int = 503, retry_seconds: float | None = None) -> Self:
        return cls(status, error.code, f"{error.message}\n{error.fix}".strip(), retry_seconds=retry_seconds)

    def build_headers(self) -> dict[str, str]:
        headers = {} if self.retry_seconds is None else {"Retry-After": str(max(math.ceil(self.retry_seconds), 1))}
        if self.status == 401:  # a browser then asks for the key
            headers["WWW-Authenticate"] = 'Basic realm="sparkserve: give the API key as the password"'
        return headers

    def build_body(self, route: str) -> bytes:
        kind = _TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        error = {"message": self.message.encode(errors="replace").decode(), "type": kind}
        if route in routes.ANTHROPIC:
            return json.dumps({"type": "error", "error": error}).encode()
        return json.dumps({"error": error | {"param": None, "code": self.code}}).encode()

    def build_event(self, route: str) -> bytes:
        """Return the error event for a stream that has begun."""
        return b"event: error\ndata: " + self.build_body(route) + b"\n\n"
