"""Shares an engine's seats among the keys whose requests wait for it."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator

from sparkserve.gateway.scheduling.messages import Ticket


class Turns:
    """One model's requests, by key. A request with no key has nobody to be fair to, and takes no seat."""

    def __init__(self) -> None:
        self._lines: dict[str | None, OrderedDict[Ticket, None]] = {}
        self._keys: dict[Ticket, str | None] = {}
        self._seated: Counter[str | None] = Counter()
        self._last_turns: Counter[str | None] = Counter()
        self._numbers = itertools.count(1)

    def count_waiting(self, key: str | None) -> int:
        return len(self._lines.get(key, ()))

    def has_seat(self, seats: int | None) -> bool:
        return not seats or self._seated.total() < seats

    def join(self, ticket: Ticket, key: str | None) -> None:
        self._keys[ticket] = key
        if key not in self._lines:
            self._lines[key] = OrderedDict()
        self._lines[key][ticket] = None

    def leave(self, ticket: Ticket) -> None:
        """Give up a ticket's place in its line, or its seat."""
        if ticket not in self._keys:
            return
        key = self._keys.pop(ticket)
        if ticket in (line := self._lines.get(key, OrderedDict())):
            del line[ticket]
            if not line:
                del self._lines[key]
        elif key is not None:
            self._seated[key] -= 1

    def take_admitted(self, seats: int | None) -> Iterator[Ticket]:
        """Yield the tickets that get in now. A seat goes to the key that holds fewest, and among equals in turn."""
        yield from self._lines.pop(None, ())
        while self._lines and self.has_seat(seats):
            key = min(self._lines, key=lambda each: (self._seated[each], self._last_turns[each]))
            ticket, _ = self._lines[key].popitem(last=False)
            if not self._lines[key]:
                del self._lines[key]
            self._seated[key] += 1
            self._last_turns[key] = next(self._numbers)
            yield ticket
