"""Reads a log once, and ranks its errors: first the one that ended the engine, and last those that it lived through."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from sparkserve.core.engine import Engine
from sparkserve.diagnosis import incidents
from sparkserve.diagnosis.incidents import Incident, Raised
from sparkserve.diagnosis.log_text import HARMLESS_LEVELS, Block
from sparkserve.diagnosis.signatures import Signature, compile_pattern, select_signatures
from sparkserve.engines import log_lines, registry

UNKNOWN = "unknown-error"
LONGEST_EVIDENCE = 480

Place = tuple[int, int]  # the block, and the record in it

_NEARBY = 1500
_MOST_MATCHES = 50  # of one pattern in one block
# An exception draws a progress bar once more on its way out, and an error may name the phase that it ends.
_NO_PROGRESS = re.compile(r"%\||% Completed|\berror loading")


@dataclass(frozen=True)
class Hit:
    """One error or warning found in a log."""

    signature: Signature | None  # none for an exception that no signature knows
    place: Place  # of its incident, if it has one
    evidence: str
    values: Mapping[str, str] = field(default_factory=dict)
    incident: Incident | None = None
    process: str = ""
    is_excused: bool = False  # it was logged as something that the engine lives with
    is_outlived: bool = False  # its process went on with its work, or the engine started again

    @property
    def kind(self) -> str:
        return self.signature.kind if self.signature else UNKNOWN

    @property
    def is_fatal(self) -> bool:
        return bool(self.incident and self.incident.is_fatal)

    @property
    def was_caught(self) -> bool:
        return self.is_excused or (self.is_outlived and not self.is_fatal)

    @property
    def weight(self) -> int:
        """Return the hit's rank as a root cause, 0 being the likeliest.

        Among errors of one weight the earliest is the root, since the others follow from it.
        """
        if self.kind == "cause":
            # A traceback that is not known to be fatal may have been caught. A bare line is a tool's last words.
            return 1 if self.incident and self.incident.frames and not self.is_fatal else 0
        if self.is_fatal:
            return 0 if self.kind == UNKNOWN else 2
        return 3


class Search:
    """Collects the hits of a log, a block at a time."""

    def __init__(self, known: list[Signature], engine: Engine | None) -> None:
        self.known = [each for each in known if each.kind != "guess"]
        self.hits: list[Hit] = []  # since the server was last ready
        self.survived: list[Hit] = []
        self.ready: Place | None = None
        self.stopping: Place | None = None  # where it was told to stop, if it has not started again
        self.version: str | None = None
        self.end = ""
        self._conditions = {text: False for each in known for text in (each.needs, each.unless) if text}
        self._given = engine
        self._signed: Engine | None = None  # the engine whose signs came after the last mention of any other
        self._mentions = {each.name: 0 for each in registry.list_torch_engines()}

    def read(self, number: int, block: Block) -> None:
        """Add a block's hits, and follow the engine's starts, stops and readiness."""
        self._note_context(block.spaced)
        found, marks = incidents.find_incidents(block), [engine.traits.log for engine in self._list_writers()]
        hits = [*self.hits, *self._find_hits(number, block, found)]
        starts = _find_last(block.spaced, (mark for each in marks for mark in each.starting))
        stops = _find_last(block.spaced, (mark for each in marks for mark in each.stopping))
        ready = _find_last(block.spaced, (mark for each in marks for mark in each.ready))
        if starts != stops:
            self.stopping = (number, stops) if stops > starts else None
        if any(not hit.is_outlived for hit in hits):
            progress = self._find_progress(block, found)
            latest = {hit.process: max(starts, progress.get(hit.process, -1)) for hit in hits}
            hits = [_mark_if_outlived(hit, number, latest[hit.process]) for hit in hits]
        if ready >= 0:
            self.ready = number, ready
            self.survived = _drop_repeats([*self.survived, *(hit for hit in hits if hit.place < self.ready)])
            hits = [hit for hit in hits if hit.place >= self.ready]
        self.hits = _drop_repeats(hits)

    def guess_engine(self) -> Engine | None:
        """Return the engine that wrote the log so far: the given one, or by its signs, or the most mentioned."""
        named = max(self._mentions, key=self._mentions.__getitem__)
        return self._given or self._signed or (registry.find_engine(named) if self._mentions[named] else None)

    def rank_hits(self, died: bool) -> list[Hit]:
        """Return the hits worth reporting, the root first. `died` says that the engine is known to have failed."""
        hits = [hit for hit in self.hits if self.holds(hit.signature) and not self._is_caused_by_stop(hit)]
        hits.sort(key=lambda hit: (hit.is_outlived, hit.weight, hit.place, self._find_order(hit)))
        errors = [hit for hit in hits if not hit.was_caught and hit.kind != "warning"]
        died = died or not self.ready or any(hit.is_fatal or hit.kind in ("symptom", "wrapper") for hit in errors)
        if self.ready and any(hit.kind == "symptom" for hit in errors):  # an earlier exception was a bad request's
            errors = [hit for hit in errors if hit.is_fatal or hit.kind != UNKNOWN]
        causes = [hit for hit in hits if hit.kind == "cause"]
        if not died:  # a server that is up logs the errors of bad requests, and warns of faults that it might meet
            shown = [hit for hit in causes if not hit.is_excused]
        elif root := next((hit for hit in errors if hit.kind != "wrapper"), None):
            shown = [root, *(hit for hit in causes if not hit.was_caught and hit is not root)]
        else:
            last_warned = [hit for hit in hits if hit.kind in ("cause", "symptom") and not hit.is_outlived]
            shown = [*last_warned, *errors]
        survived = sorted((hit for hit in self.survived if self.holds(hit.signature)), key=self._find_order)
        earlier = [replace(hit, is_excused=True) for hit in survived if hit.kind == "cause" and not hit.was_caught]
        return [*shown, *(hit for hit in (*hits, *survived) if hit.kind == "warning"), *earlier]

    def holds(self, signature: Signature | None) -> bool:
        """Return True if the log meets the signature's `needs` and `unless`."""
        if not signature:
            return True
        is_ruled_out = signature.unless and self._conditions[signature.unless]
        return not is_ruled_out and (not signature.needs or self._conditions[signature.needs])

    def _note_context(self, text: str) -> None:
        """Note what a block shows of the whole log: its last lines, the engine, its version and the conditions met."""
        self.end = (self.end + "\n" + text[-2000:])[-2000:]
        lower = text.lower()
        for name in self._mentions:
            self._mentions[name] += lower.count(name)
        # A proxy's log holds one engine after another, and the last is the one that failed.
        if (latest := _find_last(lower, self._mentions)) >= 0:
            self._signed = None
        for engine in registry.load_engines().values():
            if (signed := _find_last(text, engine.log_signs)) >= max(latest, 0):
                self._signed, latest = engine, signed
        for pattern, is_met in self._conditions.items():
            self._conditions[pattern] = is_met or bool(compile_pattern(pattern).search(text))
        if not self.version and (version := log_lines.VERSION.search(text)):
            self.version = version[1]

    def _list_writers(self) -> list[Engine]:
        """List the engines whose marks and phases count in this log."""
        if (engine := self.guess_engine()) and engine.log_signs:
            return [engine]
        return [each for each in registry.load_engines().values() if not each.log_signs]

    def _find_hits(self, number: int, block: Block, found: list[Incident]) -> Iterator[Hit]:
        owners = {record: incident for incident in found for record in incident.records}
        explained: dict[int, set[str]] = {}  # by record, the kinds that match it

        def place_hit(hit: Hit, record: int) -> Hit:
            entry, incident = block.records[record], owners.get(record)
            if incident:
                is_excused = incident.is_excused or entry.level in HARMLESS_LEVELS
            else:
                is_excused = entry.level in HARMLESS_LEVELS or bool(incidents.EXCUSE.search(hit.evidence))
            place = number, incident.records[0] if incident else record
            return replace(hit, place=place, incident=incident, process=entry.process, is_excused=is_excused)

        for signature in select_signatures(self.known, self.guess_engine()):
            for text, match in _find_matches(signature, block):
                record = text.count("\n", 0, match.start())
                if has_frames(signature, owners.get(record)):
                    if not (signature.needs or signature.unless):
                        explained.setdefault(record, set()).add(signature.kind)
                    yield place_hit(describe_match(signature, text, match), record)
        for incident in found:
            # A wrapper only says that another error happened, and what follows a known error comes of it.
            telling = [raised for raised in incident.chain if explained.get(raised.record) != {"wrapper"}]
            if telling and telling[0].record not in explained:
                telling = [raised for raised in telling if raised.record not in explained]
                hit = place_hit(Hit(None, (0, 0), _quote_chain(telling)), telling[0].record)
                yield replace(hit, incident=replace(incident, chain=telling))

    def _find_progress(self, block: Block, found: list[Incident]) -> dict[str, int]:
        """Return, by process, the last record that shows it at work. A line that names no process may be any one's."""
        quoted = {record for incident in found for record in incident.records}
        phases = [pattern for engine in self._list_writers() for pattern, _ in engine.phases]
        patterns, latest = [re.compile(pattern) for pattern in (*phases, log_lines.SERVING)], {}
        for record, text in enumerate(block.spaced.split("\n")):
            is_progress = any(pattern.search(text) for pattern in patterns) and not _NO_PROGRESS.search(text)
            if is_progress and record not in quoted:
                latest[block.records[record].process] = latest[""] = record
        return latest

    def _is_caused_by_stop(self, hit: Hit) -> bool:
        """Return True if the hit is only an engine that was told to stop reporting its workers' end as an error."""
        return bool(self.stopping and hit.place > self.stopping) and hit.kind in ("wrapper", UNKNOWN)

    def _find_order(self, hit: Hit) -> tuple[int, int]:
        """Return a hit's sort key within one incident: causes in file order, the exception, then its symptoms."""
        if not hit.signature:
            return 1, 0
        return 0 if hit.kind == "cause" else 2, self.known.index(hit.signature)


def has_frames(signature: Signature, incident: Incident | None) -> bool:
    """Return True if the incident's traceback has the frame that the signature asks for, or it asks for none."""
    if not signature.frames:
        return True
    lines = (f"{frame.path} in {frame.function}" for frame in (incident.frames if incident else ()))
    return bool(compile_pattern(signature.frames).search("\n".join(lines)))


def describe_match(signature: Signature, text: str, match: re.Match[str]) -> Hit:
    """Return the hit for a match of a signature's pattern, with its evidence and captured values."""
    start, end = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.end())
    nearby = text[max(start, match.start() - _NEARBY) : match.end() + _NEARBY]
    details = (compile_pattern(each).search(nearby) for each in signature.details)
    values = {name: value for m in (*details, match) if m for name, value in m.groupdict().items() if value}
    begin = start if match.end() - start < LONGEST_EVIDENCE else max(start, match.start() - 100)
    return Hit(signature, (0, 0), text[begin : len(text) if end < 0 else end][: 2 * _NEARBY], values)


def _quote_chain(chain: list[Raised]) -> str:
    """Quote the first exception of a chain, which is the root, and the last, which often explains it better."""
    return "\n  ".join(dict.fromkeys(raised.lines[0][:_NEARBY] for raised in (chain[0], chain[-1])))


def _find_matches(signature: Signature, block: Block) -> Iterator[tuple[str, re.Match[str]]]:
    for text, pattern in itertools.product(dict.fromkeys((block.spaced, block.glued)), signature.match):
        for match in itertools.islice(compile_pattern(pattern).finditer(text), _MOST_MATCHES):
            yield text, match


def _find_last(text: str, marks: Iterable[str]) -> int:
    """Return the number of the record that holds the last of the marks, or -1."""
    position = max(map(text.rfind, marks), default=-1)
    return text.count("\n", 0, position) if position >= 0 else -1


def _mark_if_outlived(hit: Hit, number: int, progress: int) -> Hit:
    """Return the hit, marked as outlived if its process made progress after it."""
    return replace(hit, is_outlived=True) if progress >= 0 and hit.place < (number, progress) else hit


def _drop_repeats(hits: list[Hit]) -> list[Hit]:
    """Keep one of each set of like hits: the one with the most values, else the first.

    This bounds the memory that a log takes.
    """
    kept: dict[object, Hit] = {}
    for hit in sorted(hits, key=lambda hit: (-len(hit.values), hit.place)):
        kept.setdefault((hit.signature, hit.weight, hit.is_fatal, hit.is_excused, hit.is_outlived), hit)
    return list(kept.values())
