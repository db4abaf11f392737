"""Reads text as `check` and `import` do, without judging it."""

from pathlib import Path

from sparkserve.launchfiles import reading
from sparkserve.launchfiles.shell import caveats, unknowns


def read(text, name="start.sh", **inherited):
    """The launches of a file with this text."""
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    file = reading.read_file(Path(name), {"HOME": "/home/me", **inherited}, Path.cwd())
    return [source.invocation for source in file.sources if source.invocation]


def words_of(launch):
    return [unknowns.show(word) for word in launch.call.words]


def advice_of(launch):
    return " ".join(f"{each.level}: {each.message}" for each in caveats.list_findings(launch.call.caveats))
