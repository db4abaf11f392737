"""Puts a line of Python before a `python -m` command, so that the emitted command needs no file of ours."""

import json
from collections.abc import Collection, Sequence

from sparkserve.emit.job import Variable

# Puts the variables' values in place of the words that name them.
_READ_KEYS = (
    'import os; keys=dict(("env:"+name,os.getenv(name) or sys.exit(name+" must be set")) for name in {names})',
    "sys.argv[3:]=[keys.get(word,word) for word in sys.argv[3:]]",
)
# Makes a CORS middleware that lets in any page answer 403 to those that are not on loopback.
_REFUSE_PAGES = (
    "import re; from starlette.middleware.cors import CORSMiddleware as Cors; from starlette.responses import Response",
    'is_foreign=re.compile(b"null|https?://(?!(localhost|127[.][.0-9]+|.::1.)(:[0-9]+)?$)").match',
    "answer=Cors.__call__; Cors.__call__=lambda self,scope,*rest: Response(status_code=403)(scope,*rest) "
    'if is_foreign(dict(scope.get("headers",())).get(b"origin",b"")) else answer(self,scope,*rest)',
)
_RUN_MODULE = 'module=sys.argv[2]; del sys.argv[1:3]; runpy.run_module(module,run_name="__main__",alter_sys=True)'


def add_preamble(words: Sequence[str], secrets: Collection[str], *, refuses_pages: bool) -> tuple[str, ...]:
    """Return a command that reads these variables itself, since `ps` shows what a target expands.

    With `refuses_pages`, it also keeps other sites' pages out. Any command but `python -m` is returned as it is.
    """
    hidden = {f"${{{name}}}": name for name in secrets}
    used = [hidden[word] for word in words if isinstance(word, Variable) and word in hidden]
    steps = [step.format(names=json.dumps(used)) for step in _READ_KEYS] if used else []
    steps += _REFUSE_PAGES if refuses_pages else ()
    if not steps or "-m" not in words:
        return tuple(words)
    words = [f"env:{hidden[word]}" if isinstance(word, Variable) and word in hidden else word for word in words]
    start = words.index("-m")
    return (*words[:start], "-c", "; ".join(("import runpy,sys", *steps, _RUN_MODULE)), *words[start:])
