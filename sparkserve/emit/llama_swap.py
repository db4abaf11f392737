"""Emits a llama-swap config. llama-swap runs no shell, but splits `cmd` as one would, after expanding its macros."""

import re
import shlex
from collections.abc import Mapping, Sequence

from sparkserve.catalog import templates
from sparkserve.emit import quoting
from sparkserve.emit.job import Job, Server, Variable

ON_DEMAND = True
GROUP = "sparkserve"

_MACRO = re.compile(r"\$\{")
_ODD_NAME = re.compile(r"^(?![A-Z_][A-Z0-9_]*$)")
_LINE_BREAK = re.compile("\n")
_FEWEST_REQUESTS = 64
_DEFAULT_TIMEOUT = 120  # llama-swap's own


def emit(job: Job) -> dict[str, str]:
    entries = [_build_entry(server) for server in job.servers]
    timeout = max((server.start_seconds for server in job.servers), default=_DEFAULT_TIMEOUT)
    filters = {"quoted": quoting.quote_for_yaml, "comment": quoting.format_comment}
    residents = [server.name for server in job.servers if server.resident]
    sharers = [server.name for server in job.servers if job.together and not server.resident]
    text = templates.render(
        "llama-swap.yaml",
        filters,
        job=job,
        entries=entries,
        timeout=timeout,
        group=GROUP,
        residents=residents,
        sharers=sharers,
    )
    return {"llama-swap.yaml": text}


def _build_entry(server: Server) -> dict[str, object]:
    env = quoting.add_path(server) if not server.container else {}
    settings = [f"{name}={value}" for name, value in env.items()]
    _require_expressible(server, env, settings)
    return {
        "server": server,
        "cmd": quoting.lay_out_rows(quoting.make_absolute(server.argv, server), _quote_word),
        "stop": server.stop_argv and " ".join(map(_quote_word, quoting.make_absolute(server.stop_argv, server))),
        "env": [*settings, *(f"{name}=${{env.{name}}}" for name in server.secrets)],
        # Beyond this llama-swap answers 429, where the engine would have queued the request.
        "limit": max(4 * server.sequences, _FEWEST_REQUESTS),
    }


def _require_expressible(server: Server, env: Mapping[str, str], settings: Sequence[str]) -> None:
    """Raise InputError if the server has a name or value that llama-swap's config cannot carry."""

    def refuse(texts: Sequence[str], pattern: re.Pattern[str], why: str, fix: str) -> None:
        quoting.refuse_matches(texts, pattern, server, f"llama-swap {why}", fix)

    one_line = "Write it on one line, or put it in a file and give the file's path."
    refuse(server.argv, quoting.UNPRINTABLE, "garbles line breaks and control characters", one_line)
    refuse(settings, _LINE_BREAK, "takes no line break in a variable", one_line)
    refuse([*env, *server.secrets], _ODD_NAME, "wants variables in capitals", "Rename it.")
    outside = [server.name, server.served_name, *server.aliases, server.health or ""]
    outside += [
        setting for setting, value in zip(settings, env.values(), strict=True) if not isinstance(value, Variable)
    ]
    refuse(outside, _MACRO, "would take ${ for a macro", "Change that name or value.")


def _quote_word(text: str) -> str:
    if isinstance(text, Variable):
        return (
            "${PORT}".join(part and shlex.quote(part) for part in text.split("${PORT}"))
            if "${PORT}" in text
            else f"'{text.replace('${', '${env.')}'"
        )
    # Macros are expanded even inside quotes, so ${ is cut in two.
    return shlex.quote(text).replace("${", "$''{")
