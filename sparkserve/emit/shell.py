"""Emits a POSIX shell script. With several models, its argument says which to start."""

import re

from sparkserve.catalog import templates
from sparkserve.emit import quoting
from sparkserve.emit.job import Job

_FILTERS = {"shell": quoting.quote_for_shell, "comment": quoting.format_comment}
_LOOKS_LIKE_SYNTAX = re.compile("[$`~\\\\\u2018\u2019]")


def emit(job: Job) -> dict[str, str]:
    name = job.servers[0].slug if len(job.servers) == 1 else "models"
    # Laid out here, since indenting it later would change a word that has a line break.
    indent = "  " if len(job.servers) == 1 else "    "
    commands = {
        server.name: f" \\\n{indent}".join(quoting.lay_out_rows(server.argv, quoting.quote_for_shell))
        for server in job.servers
    }
    texts = (text for server in job.servers for text in (*server.argv, *server.env.values(), *server.path))
    syntax = any(_LOOKS_LIKE_SYNTAX.search(text) for text in texts)
    return {
        f"{name}.sh": templates.render("shell.sh", _FILTERS, job=job, commands=commands, quoted_shell_syntax=syntax)
    }
