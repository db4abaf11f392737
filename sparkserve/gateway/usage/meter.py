"""Times one request, and takes the engine's own counts of tokens from its answer as that passes."""

import time

from sparkserve.engines import token_counts
from sparkserve.gateway.bodies import Body, JsonBody, is_true
from sparkserve.store.usage import RequestRow


class RequestMeter:
    def __init__(self, key: str, route: str) -> None:
        self.row = RequestRow(time.time(), key, "", route)
        self._came = time.monotonic()
        self._sent: float | None = None
        self._last_piece = 0.0
        self._hides_usage = False
        self._tail = b""

    def ask_for_usage(self, body: Body, name: str) -> Body:
        """Begin the wait for the entry `name`, and return a body whose answer will have the engine's counts."""
        self.row.model, self._came = name, time.monotonic()
        if self.row.route in token_counts.COUNTED_ON_REQUEST and isinstance(body, JsonBody) and body.is_stream:
            options = body.read_field("stream_options") or {}
            if isinstance(options, dict) and not is_true(options.get("include_usage")):
                self._hides_usage = True
                options.pop("continuous_usage_stats", None)  # it had no effect without `include_usage`
                return body.set_field("stream_options", options | {"include_usage": True})
        return body

    def end_wait(self) -> float:
        """Note that the request is being sent on, and return the seconds that it has waited."""
        self._sent = time.monotonic()
        return self._sent - self._came

    def take_piece(self, piece: bytes, is_stream: bool) -> bytes:
        """Measure a piece of the answer, and return what the client is to get of it."""
        self._last_piece, row = time.monotonic(), self.row
        if is_stream and row.first_token_seconds is None and self._sent and token_counts.has_token(piece, row.route):
            row.first_token_seconds = self._last_piece - self._sent
        # A stream comes in whole lines, and a long answer of another kind may be cut anywhere.
        usages = token_counts.list_usages(self._tail + piece)
        if not is_stream:
            self._tail = (self._tail + piece[-token_counts.USAGE_BYTES :])[-token_counts.USAGE_BYTES :]
        for given, cached, output in map(token_counts.read_counts, usages):
            if given is not None and given >= (row.input_tokens or 0):  # Anthropic's last event may repeat only a part
                row.input_tokens, row.cached_tokens = given, row.cached_tokens if cached is None else cached
            if output is not None:
                row.output_tokens = output
        return token_counts.drop_usage_event(piece) if usages and is_stream and self._hides_usage else piece

    def finish(self) -> RequestRow:
        """Return the row with its times and rates. Without a stream, the decode rate includes reading the prompt."""
        row, now = self.row, time.monotonic()
        row.wait_seconds = (self._sent or now) - self._came
        if self._sent is None:
            return row
        row.seconds = seconds = max((self._last_piece if row.status < 400 else 0) or now, self._sent) - self._sent
        first = row.first_token_seconds
        if row.input_tokens and (prefill := first if row.output_tokens else seconds):
            row.prefill_rate = (row.input_tokens - (row.cached_tokens or 0)) / prefill
        if row.output_tokens and seconds:
            is_timed = first is not None and seconds > first and row.output_tokens > 1
            row.decode_rate = (
                (row.output_tokens - 1) / (seconds - (first or 0)) if is_timed else row.output_tokens / seconds
            )
        return row
