"""Cuts the text that a build is calibrated on into samples."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from sparkserve import disk
from sparkserve.core.errors import InputError, warn
from sparkserve.core.finding import Finding
from sparkserve.core.units import plural

_DEFAULT = Path(__file__).with_name("calibration.txt")
_SAMPLE = re.compile(r"(?s).{1,1500}\Z|.{750,1500}\n|.{1,1500}")  # it ends with a line where it can
_LEAST_CHARACTERS = 2000
_AMPLE_CHARACTERS = 10_000
_MOST_SAMPLES = 256
_FIX = "Give plain UTF-8 text like the prompts and answers that you expect, or leave --calibration out."


@dataclass(frozen=True)
class CalibrationText:
    name: str
    sha256: str
    samples: tuple[str, ...]

    def describe(self) -> str:
        return f"{plural(len(self.samples), 'sample')} of {self.name}"


def read_calibration(path: Path | None) -> CalibrationText:
    """Read the user's text, or else our own. Of a long one, samples are taken evenly from start to end."""
    text = disk.read_text(path or _DEFAULT).strip()
    if "\0" in text:
        message = f"{path} holds NUL bytes, so it is binary, or UTF-16 with no byte order mark."
        raise InputError(message, _FIX, code="bad-calibration")
    if (count := len(re.sub(r"\s+", " ", text[: 2**20]))) < _LEAST_CHARACTERS:
        state = f"has {plural(count, 'character')}" if count else "is empty"
        raise InputError(
            f"{path} {state}; calibrating takes at least {_LEAST_CHARACTERS:,}.", _FIX, code="bad-calibration"
        )
    if count < _AMPLE_CHARACTERS:
        message = f"{path} has only {count:,} characters, so larger activations than it shows will be clipped."
        warn(Finding("warning", "short-calibration", message, f"Give {_AMPLE_CHARACTERS:,} or more."))
    pieces = [piece for piece in map(str.strip, _SAMPLE.findall(text)) if piece]
    taken = min(len(pieces), _MOST_SAMPLES)
    samples = tuple(pieces[number * len(pieces) // taken] for number in range(taken))
    return CalibrationText(
        path.name if path else "sparkserve's own text", hashlib.sha256(text.encode()).hexdigest(), samples
    )
