"""Seeded scripts give the reader the same arguments and variables as they give a stand-in for vllm under real bash."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from sparkserve.launchfiles.shell import unknowns
from support import launch_files

SCRIPTS = int(os.environ.get("SPARKSERVE_TEST_SCRIPTS", "40"))  # for each seed
STUB = '#!/bin/sh\nshift\nprintf "%s\\0" "$#" "$@" "${A-none}" "${B-none}" "${C-none}" "${U-none}" > "$REPORT"\n'
NAMES = ["A", "B", "C", "U"]  # U is never assigned but by ${U:=x}
TEXTS = ["a", "b", "ab", "org/name-8B", "x.y.z", "7", "0"]
AWKWARD = ["'a b'", '"c  d"', "''", """'{"k": [1, 2]}'""", '"{\\"k\\":1}"', "a\\ b", "$'t\\tu'", "'#x'", "é", '"it\'s"']


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def pick(self, *choices):
        """A function among the choices is called only if it is the one."""
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def number(self, depth=0):
        if depth > 2:
            return self.pick("N", "$N", "3", "1024", "010", "0x1f", "${#L[@]}")
        left, right = self.number(depth + self.pick(1, 2)), self.number(depth + self.pick(1, 2))
        sign = self.pick("+", "-", "*", "<", ">=", "==", "&&", "||", "&", "|")
        return self.pick(
            f"{left} {sign} {right}",
            f"({left} {sign} {right})",
            f"{left} / 3",
            f"- {left} % 5",
            f"(N > 2 ? {left} : {right})",
            f"! {left}",
        )

    def expansion(self, depth):
        name = self.pick(*NAMES)
        inner = self.pick(*TEXTS, "a b", lambda: self.expansion(depth + 1) if depth < 2 else "z")
        return self.pick(
            f"${{{name}}}",
            f"${{{name}{self.pick(':-', '-', ':+', '+', ':=')}{inner}}}",
            f"${{{name}{self.pick('#', '##', '%', '%%')}{self.pick('*/', '.*', 'a', '?', '*[0-9]', '-*')}}}",
            f"${{{name}{self.pick('/', '//', '/#', '/%')}{self.pick('a', '.', 'b*', '[ax]')}/{self.pick('', 'Q')}}}",
            f"${{{name}{self.pick('^^', ',,', '^', ':1', ':0:2', ': -2')}}}",
            f"${{#{name}}}",
            self.pick("${L[0]}", "${L[1]:-d}", "${L[*]}", "${#L[@]}", "${M[k]}", "${M[j]:-e}", "${1:-first}", "$#"),
            lambda: f"$(( {self.number()} ))",
            self.pick('$(basename "$0")', '$(cd "$(dirname "$0")" && pwd)', "`echo hi`", '$(printf "%s-%s" a "$N")'),
            self.pick('$(dirname "${BASH_SOURCE[0]}")', "$(pwd)", '$(g "$N" x)'),
        )

    def word(self):
        def part():
            return self.pick(
                self.pick(*TEXTS), self.pick(*AWKWARD), lambda: self.expansion(0), lambda: f'"{self.expansion(0)}"'
            )

        return "".join(part() for _ in range(self.pick(1, 1, 2)))

    def words(self):
        spread = ['"${L[@]}"', "${L[@]}", '"${L[@]:1}"', '${L[@]+"${L[@]}"}', '"$@"', "p{1,2}", '${A:+w "$A"}']
        return " ".join(self.pick(self.word, self.word, self.pick(*spread)) for _ in range(self.pick(1, 2, 3)))

    def condition(self):
        name, text = self.pick(*NAMES), self.pick(*TEXTS)
        return self.pick(
            f'[ {self.pick("-n", "-z")} "${name}" ]',
            f'[ "${name}" {self.pick("=", "!=")} {text} -a ! -z "$N" ]',
            f"[[ ${name} {self.pick('==', '!=')} {self.pick(text, 'a*', '*/*', '[0-9]')} || $N -gt 5 ]]",
            f"[[ ! ( -n ${name} && ${name} =~ ^(a|[0-9])+$ ) ]]",
            f'test "$N" {self.pick("-lt", "-ge", "-eq")} 4',
            lambda: f"(( {self.number()} ))",
            self.pick("true", "false", "! true", "[ -f lib.sh ]", "[ -d nowhere ]", f'p "${name}"'),
        )

    def statement(self, depth):
        name, jump = self.pick(*NAMES[:3]), self.pick("break", "continue")

        def block():
            return self.block(depth + 1)

        simple = [
            lambda: f"{name}{self.pick('=', '=', '+=')}{self.word()}",
            lambda: f"export {name}={self.word()}",
            lambda: f"L{self.pick('=', '+=')}({self.words()}{self.pick('', chr(10), ' # note' + chr(10))})",
            lambda: f"N=$(( ({self.number()}) % 100 ))",
            lambda: f"M[{self.pick('k', 'j')}]={self.word()}",
            lambda: f"set -- {self.words()}",
            lambda: f"f {self.words()}",
            lambda: f"{self.condition()} {self.pick('&&', '||')} {name}={self.word()}",
            lambda: f"{self.condition()} && {name}={self.word()} || N=9",
            self.pick(f"unset {name}", f"export {name}", ". ./lib.sh", "((N++))", "shift", f"eval '{name}=$N'"),
            self.pick(f'read -r {name} C <<< "r s t"', f"{name}=$(cat <<END\nh $N 'i'\nEND\n)", ": # it's nothing"),
        ]
        nested = [
            lambda: (
                f"if {self.condition()}; then\n{block()}\nelif {self.condition()}\nthen {block()}\nelse\n{block()}\nfi"
            ),
            lambda: f'case "${name}" in\n a|b) {block()}\n;;\n */*)\n{block()}\n;;\n "") N=1 ;&\n *) {block()}\nesac',
            lambda: f"for {name} in {self.words()}; do\n{self.condition()} && {jump}\n{block()}\ndone",
            lambda: f"for ((i{depth}=0; i{depth}<2; i{depth}++)); do {block()}\ndone",
            lambda: f"( {block()}\n)",
            lambda: f"{{ {block()}\n}} >/dev/null",
            f'while [ $# -gt 0 ]; do {name}="$1"; shift; done',
        ]
        return self.pick(*simple, *(nested if depth < 2 else ()))

    def block(self, depth):
        return "\n".join(self.statement(depth) for _ in range(self.pick(1, 2) if depth else 7))

    def script(self):
        command = f"vllm serve m {self.words()} \\\n  {self.words()} `# why` \\\n  {self.words()}"
        launch = self.pick(
            command,
            f"exec {command} 2>&1 last",
            lambda: f"B={self.word()} nohup {command} >log &\nwait",
            f"env C=1 {command} | cat",
            f'run() {{ "$@"; }}\nrun {command}',
            f"""bash -c 'exec "$@"' sh {command}""",
            f'cmd=({command}\n)\n"${{cmd[@]}}"',
        )
        functions = (
            'f() { local A="$1" x; B="$A$#"; [ -n "$2" ] || return 1; C=$2; }\n'
            'function g { echo "$2$1"; }\np() { case $1 in a*) return 0;; esac; return 1; }'
        )
        return f"#!/bin/bash\nN=2\nL=()\ndeclare -A M=([k]=v)\n{functions}\n{self.block(0)}\n{launch}\n"


@pytest.mark.parametrize("seed", range(4))
def test_the_reader_agrees_with_bash(seed, tmp_path):
    Path("vllm").write_text(STUB)
    Path("vllm").chmod(0o755)
    Path("lib.sh").write_text('export C="lib$N"\nL+=(from lib)\n')
    env = {"PATH": f"{tmp_path}:{os.defpath}", "REPORT": str(tmp_path / "report"), "LC_ALL": "C.UTF-8"}
    writer = Writer(seed)
    for _ in range(SCRIPTS):
        text = writer.script()
        (launch,) = launch_files.read(text)
        Path("report").unlink(missing_ok=True)
        subprocess.run(["bash", tmp_path / "start.sh"], env=env, capture_output=True, timeout=60)
        count, *recorded, _ = Path("report").read_text().split("\0")
        found = [*launch.call.words, *(launch.call.env.get(name, "none") for name in NAMES)]
        assert (len(launch.call.words), [*map(unknowns.drop_unset, found)]) == (int(count), recorded), text
