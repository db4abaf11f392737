"""Writes a build's card: where it came from, how it was made, and with what."""

import json
import re
from collections.abc import Iterator, Mapping

from sparkserve.core.units import size
from sparkserve.core.version import __version__
from sparkserve.quantize.preview import BuildPreview
from sparkserve.quantize.source import CARD

SOURCE_CARD = "SOURCE_README.md"
_FRONT_MATTER = re.compile(r"\A---\r?\n(.*?)\n---", re.DOTALL)
_LICENCE_LINE = re.compile(r"^license(?:_name|_link)?:.*(?:\n[ -].*)*", re.MULTILINE)


def write_card(preview: BuildPreview, versions: Mapping[str, str], legal: Mapping[str, bytes]) -> str:
    """Return the card as Markdown. It names no path of this machine, since a build may be published."""
    return "\n".join([*_write_front_matter(preview, legal), "", *_write_body(preview, versions, legal), ""])


def find_licence_lines(legal: Mapping[str, bytes]) -> list[str]:
    """Return the lines of the source's card that name its licence."""
    found = _FRONT_MATTER.match(legal.get(CARD, b"").decode(errors="replace"))
    return [line.rstrip() for line in _LICENCE_LINE.findall(found[1])] if found else []


def _write_front_matter(preview: BuildPreview, legal: Mapping[str, bytes]) -> Iterator[str]:
    yield "---"
    yield from find_licence_lines(legal)
    if repo := preview.source.snapshot.repo:
        yield from (f"base_model: {json.dumps(repo)}", "base_model_relation: quantized")
    yield from (f"tags: [compressed-tensors, {preview.recipe.format.name}]", "---")


def _write_body(preview: BuildPreview, versions: Mapping[str, str], legal: Mapping[str, bytes]) -> Iterator[str]:
    snapshot, target, text = preview.source.snapshot, preview.recipe.format, preview.calibration
    commit = snapshot.commit or (snapshot.folder.name if snapshot.repo_folder else None)
    yield from (f"# {_escape(snapshot.name)} as {target.name}", "", "| | |", "|---|---|")
    yield f"| Source | {_escape(snapshot.name)} |"
    yield f"| Commit | {_escape(commit or 'None: it was a folder.')} |"
    yield f"| Format | {target.name}: {target.summary} (llm-compressor's {target.scheme}, rounded to nearest) |"
    yield f"| Calibration | {f'{_escape(text.describe())}, SHA-256 {text.sha256}' if text else 'None'} |"
    yield f"| Tools | {', '.join(f'{name} {each}' for name, each in {'sparkserve': __version__, **versions}.items())} |"
    yield from ("", "## Copied unchanged", "", "| Part | Size | Why |", "|---|---|---|")
    yield from (f"| {keep.name} | {size(count)} | {keep.why} |" for keep, count in preview.sum_kept().items())
    yield from ("", "`ignore` in config.json lists these layers. Every other linear layer is quantized.", "")
    yield "Quantizing changes a model's answers. `sparkserve bench SOURCE BUILD --fidelity` measures by how much."
    yield f"The source's licence applies.{f' Its own card is {SOURCE_CARD}.' if CARD in legal else ''}"


def _escape(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))
