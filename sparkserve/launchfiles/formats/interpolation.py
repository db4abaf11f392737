"""Expands variables as Compose files and Dockerfiles do."""

import re
from collections.abc import Mapping
from dataclasses import replace

from sparkserve.catalog.yaml_text import format_value
from sparkserve.core.errors import InputError
from sparkserve.launchfiles.formats.source import place_at
from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.caveats import Caveat
from sparkserve.launchfiles.shell.invocation import Call, Reading, require_shallow, require_short

_VARIABLE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(:?[-?+]|(?=\})))", re.ASCII)


class Interpolation:
    """Expands ${NAME:-default} and the like. Each variable that is unset is noted on `self.call`."""

    def __init__(self, values: Mapping[str, str], call: Call, reading: Reading) -> None:
        self.values, self.call, self.reading, self.place = values, call, reading, call.place

    def expand(self, value: object, depth: int = 0) -> str:
        """Return a YAML value as text, with its variables expanded."""
        require_shallow(depth)
        if not depth:
            self.place = place_at(self.call, value).place
        text = format_value(value)
        result, position = "", 0
        while match := _VARIABLE.search(text, position):
            end = _find_closing(text, match.end()) if match[3] else match.end()
            name, operand = match[2] or match[3], text[match.end() : end - 1]
            expanded = match[1] or self._substitute(name, match[4] or "", operand, depth)
            result += text[position : match.start()] + expanded
            position = end
            require_short(len(result))
        self.reading.spend(1 + len(result) // 200)
        return result + text[position:]

    def _substitute(self, name: str, sign: str, operand: str, depth: int) -> str:
        self.reading.spend()
        value = self.values.get(name)
        if value is None:
            self.call = replace(self.call, caveats=self.call.caveats | {Caveat(self.place, "unset", name)})
        is_set = bool(value) if sign.startswith(":") else value is not None
        if sign.endswith("+"):
            return self.expand(operand, depth + 1) if is_set else ""
        if value is not None and is_set:
            return value
        if sign.endswith("-"):
            return self.expand(operand, depth + 1)
        return (unknowns.mark_unknown if sign else unknowns.mark_unset)(f"${{{name}}}")


def _find_closing(text: str, position: int) -> int:
    """Return the position after the } that closes the ${ before `position`."""
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, position):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise InputError("A ${ in the file is never closed.", "Close it. In a Compose file, $$ is a dollar sign.")
