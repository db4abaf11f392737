"""The gateway's own errors, in the format of the API that the client speaks."""

import math
from typing import Any, Self

from starlette.responses import JSONResponse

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

    def encode(self, route: str) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        message = self.message.encode(errors="replace").decode()
        if route in routes.ANTHROPIC:
            return {"type": "error", "error": {"type": kind, "message": message}}
        return {"error": {"message": message, "type": kind, "param": None, "code": self.code}}

    def build_response(self, route: str) -> JSONResponse:
        headers = {} if self.retry_seconds is None else {"Retry-After": str(max(math.ceil(self.retry_seconds), 1))}
        if self.status == 401:  # a browser then asks for the key
            headers["WWW-Authenticate"] = 'Basic realm="sparkserve: give the API key as the password"'
        return JSONResponse(self.encode(route), self.status, headers)

    def build_event(self, route: str) -> bytes:
        """For a stream that has begun. The blank line first ends any event that was cut short."""
        return b"\n\nevent: error\ndata: " + self.build_response(route).body + b"\n\n"
