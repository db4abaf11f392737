"""systemd services, for one user or for the system."""

import getpass
import os
import re
import shlex
from pathlib import Path

from sparkserve import disk
from sparkserve.catalog import templates
from sparkserve.emit import words
from sparkserve.emit.job import Job, Server, Variable

_PLAIN = re.compile(r"[\w@+=:,./-]+", re.ASCII)
_BAD_PROGRAM = re.compile(r"""["'\\$\x00-\x1f\x7f]""")  # systemd refuses these in a program's path, even quoted


def emit(job: Job) -> dict[str, str]:
    units = [_unit(server) for server in job.servers]
    return {
        unit: templates.render(
            "systemd.service",
            {"word": _word, "quoted": _quoted, "comment": words.comment},
            job=job,
            server=server,
            unit=unit,
            earlier=units[:number],
            others=[other for other in units if other != unit],
            user=_user(),
            env=words.with_path(server),
            start=words.rows(_startable(words.absolute(server.argv, server)), _word),
            stop=server.stop_argv and _startable(words.absolute(server.stop_argv, server)),
        )
        for number, (unit, server) in enumerate(zip(units, job.servers, strict=True))
    }


def folder(job: Job) -> Path:
    return Path("/etc/systemd/system") if job.system else disk.config_folder().parent / "systemd" / "user"


def next_steps(job: Job) -> list[str]:
    """Models that are each sized to run alone cannot all be enabled."""
    control = "sudo systemctl" if job.system else "systemctl --user"
    units = [_unit(server) for server in (job.servers if job.together else job.servers[:1])]
    linger = [] if job.system else [f"loginctl enable-linger {shlex.quote(_user())}"]
    return [f"{control} daemon-reload", f"{control} enable --now {' '.join(units)}", *linger]


def _unit(server: Server) -> str:
    return f"sparkserve-{server.slug}.service"


def _user() -> str:
    return os.environ.get("SUDO_USER") or getpass.getuser()


def _startable(argv: tuple[str, ...]) -> tuple[str, ...]:
    return ("/bin/sh", "-c", 'exec "$0" "$@"', *argv) if _BAD_PROGRAM.search(argv[0]) else argv


def _word(text: str) -> str:
    """Of a command line, where systemd also expands variables."""
    return text if isinstance(text, Variable) else _quoted(text.replace("$", "$$"))


def _quoted(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    text = re.sub(r'["\\]', r"\\\g<0>", text.replace("%", "%%"))
    return '"{}"'.format(words.UNPRINTABLE.sub(lambda m: "".join(f"\\x{byte:02x}" for byte in m[0].encode()), text))
