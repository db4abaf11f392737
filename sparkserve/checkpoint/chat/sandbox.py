"""Renders a stranger's chat template. It runs as a process of its own, which the kernel ends at a limit.

Jinja's sandbox keeps a template away from Python's objects, but not from looping or from filling the memory.
The template and the variables of each rendering come as JSON on stdin; a text or null for each goes to stdout.
"""

import json
import resource
import signal
import sys
from datetime import date
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, ext, nodes, parser, sandbox

# CPU time gives the same answer on a busy machine as on an idle one. Real templates take up to 0.22 s and 0.03 s.
_COMPILE_SECONDS = 0.8
_RENDER_SECONDS = 0.25
_MEMORY_BYTES = 2**29
_LONGEST_TEXT = 2**17


class _GenerationBlock(ext.Extension):
    """Accepts transformers' `generation` tag around the assistant's words. It changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _encode_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compile_template(text: str) -> Template:
    """Compile a chat template in Jinja's sandbox, with the filters and functions that transformers gives it."""
    environment = sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationBlock]
    )
    environment.intercepted_binops = frozenset({"**", "*"})  # or Jinja works out huge constants as it compiles
    environment.filters |= {"tojson": _encode_json, "fromjson": json.loads, "from_json": json.loads}
    return environment.from_string(text, {"raise_exception": _refuse, "strftime_now": date(2026, 1, 1).strftime})


def _render_all(text: str, conversations: list[dict[str, Any]]) -> list[str | None]:
    """Render each conversation under a limit of CPU time, with None for those that the template refuses."""
    signal.setitimer(signal.ITIMER_PROF, _COMPILE_SECONDS)
    template = _compile_template(text)
    signal.setitimer(signal.ITIMER_PROF, _RENDER_SECONDS)
    texts: list[str | None] = []
    faults = []
    for variables in conversations:
        try:
            rendered = template.render(variables)
        except (MemoryError, RecursionError):
            raise
        except Exception as error:  # a template may refuse one conversation and take the next
            faults.append(error)
            texts.append(None)
            continue
        if len(rendered) > _LONGEST_TEXT:
            raise MemoryError
        texts.append(rendered.encode(errors="replace").decode())
    if len(faults) == len(conversations):
        raise faults[0]
    return texts


def main() -> None:
    text, conversations = json.load(sys.stdin)
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    try:
        json.dump(_render_all(text, conversations), sys.stdout)
    except MemoryError:
        sys.exit("it writes far more text than a prompt has")
    except Exception as error:
        line = f"line {error.lineno}: " if hasattr(error, "lineno") else ""
        sys.exit(f"{line}{error}")


if __name__ == "__main__":
    main()
