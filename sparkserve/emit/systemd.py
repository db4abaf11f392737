"""Emits systemd services, for one user or for the system."""

import contextlib
import getpass
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkserve import disk
from sparkserve.catalog import templates
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.emit import quoting
from sparkserve.emit.job import Job, Variable

_PLAIN = re.compile(r"[\w@+=:,./-]+", re.ASCII)
_BAD_PROGRAM = re.compile(r"""["'\\$\x00-\x1f\x7f]""")  # systemd refuses these in a program's path, even quoted


@dataclass(frozen=True)
class Rivals:
    """The installed units, outside its own job, that a unit cannot run beside."""

    units: tuple[str, ...] = ()
    earlier: tuple[str, ...] = ()  # those of them that it is ordered after


def emit(job: Job, rivals: Mapping[str, Rivals] | None = None) -> dict[str, str]:
    units = [name_unit(server.slug) for server in job.servers]
    return {
        unit: templates.render(
            "systemd.service",
            {"word": _quote_word, "quoted": _quote_value, "comment": quoting.format_comment},
            job=job,
            server=server,
            unit=unit,
            earlier=units[:number],
            others=[other for other in units if other != unit],
            rivals=(rivals or {}).get(unit, Rivals()),
            user=_find_user(),
            env=quoting.add_path(server),
            start=quoting.lay_out_rows(_make_startable(quoting.make_absolute(server.argv, server)), _quote_word),
            stop=server.stop_argv and _make_startable(quoting.make_absolute(server.stop_argv, server)),
        )
        for number, (unit, server) in enumerate(zip(units, job.servers, strict=True))
    }


def locate_unit_folder(*, system: bool) -> Path:
    return Path("/etc/systemd/system") if system else disk.locate_config_folder().parent / "systemd" / "user"


def list_next_steps(job: Job, changed: Sequence[str]) -> list[str]:
    """List the commands that enable and start the installed units.

    Models that are each sized to run alone cannot all be enabled, so a changed unit is restarted only if it runs.
    """
    control = spell_systemctl(system=job.system)
    units = [name_unit(server.slug) for server in (job.servers if job.together else job.servers[:1])]
    linger = [] if job.system else [f"loginctl enable-linger {shlex.quote(_find_user())}"]
    restart = [f"{control} try-restart {' '.join(changed)}"] if changed else []
    return [f"{control} daemon-reload", *restart, f"{control} enable --now {' '.join(units)}", *linger]


def spell_systemctl(*, system: bool) -> str:
    return "sudo systemctl" if system else "systemctl --user"


def list_stored(slug: str, *, system: bool) -> list[str]:
    """Return the variables that a unit's EnvironmentFile sets."""
    with contextlib.suppress(InputError):
        return re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*\S", disk.read_text(_locate_secret_file(slug, system)))
    return []


def check_secret_files(job: Job) -> Iterator[Finding]:
    """Warn of each unit that will refuse to start, since its EnvironmentFile lacks a secret."""
    for server in job.servers:
        path, stored = _locate_secret_file(server.slug, job.system), list_stored(server.slug, system=job.system)
        if missing := [f"{name}=..." for name in server.secrets if name not in stored]:
            message = f"{name_unit(server.slug)} will not start until {path} sets its secrets."
            fix = f"Write a line there for {' and '.join(missing)}, and keep it private with chmod 600."
            yield Finding("warning", "missing-secret", message, fix)


def name_unit(slug: str) -> str:
    return f"sparkserve-{slug}.service"


def _locate_secret_file(slug: str, system: bool) -> Path:
    return (Path("/etc/sparkserve") if system else disk.locate_config_folder()) / f"{slug}.env"


def _find_user() -> str:
    return os.environ.get("SUDO_USER") or getpass.getuser()


def _make_startable(argv: tuple[str, ...]) -> tuple[str, ...]:
    """Return the command behind /bin/sh if systemd would refuse its program's path."""
    return ("/bin/sh", "-c", 'exec "$0" "$@"', *argv) if _BAD_PROGRAM.search(argv[0]) else argv


def _quote_word(text: str) -> str:
    """Quote a word of a command line, where systemd also expands variables."""
    return text if isinstance(text, Variable) else _quote_value(text.replace("$", "$$"))


def _quote_value(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    text = re.sub(r'["\\]', r"\\\g<0>", text.replace("%", "%%"))
    return '"{}"'.format(quoting.UNPRINTABLE.sub(lambda m: "".join(f"\\x{byte:02x}" for byte in m[0].encode()), text))
