"""The tests of `[ ]` and `[[ ]]`. Where one cannot be decided, the guess is noted."""

import fnmatch
import operator
import os
import re
import warnings
from collections.abc import Sequence

from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash import arithmetic, words
from sparkserve.launchfiles.shell.bash.state import Shell
from sparkserve.launchfiles.shell.invocation import require_shallow

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TEXTUAL = {"=": operator.eq, "==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt}
_BINARY = {*_NUMERIC, *_TEXTUAL, "=~", "-nt", "-ot", "-ef"}
_ATOM = re.compile(r"\[\^?\]?[^\]]*\]|\\.|[^()|*+?{}^$]")
_FILE_TESTS = {"-d": os.path.isdir, "-f": os.path.isfile, "-L": os.path.islink}
_FILE_TESTS |= dict.fromkeys(("-e", "-r", "-w", "-x", "-s"), os.path.exists)


def evaluate_test(parts: Sequence[str], shell: Shell, *, is_double: bool) -> bool:
    """Return the result of a test. The words of `[[ ]]` come as they were typed, and those of `[ ]` expanded."""
    return _Test(parts, shell, is_double).read_any(0)


def guess_result(shell: Shell, subject: str, result: bool) -> bool:
    """Note that a test could not be decided, and return the `result` that is assumed."""
    text = f"tests {subject}, which is not known without running it; the test was taken as {str(result).lower()}"
    shell.note("guess", text, "If that is wrong, write the value out.")
    return result


class _Test:
    def __init__(self, parts: Sequence[str], shell: Shell, is_double: bool) -> None:
        self.waiting, self.shell, self.is_double = list(reversed(parts)), shell, is_double

    def read_any(self, depth: int) -> bool:
        """Evaluate tests joined by "or"."""
        results = [self._read_all(depth)]
        while self._take("||" if self.is_double else "-o"):
            results.append(self._read_all(depth))
        return any(results)

    def _read_all(self, depth: int) -> bool:
        """Evaluate tests joined by "and"."""
        results = [self._read_one(depth)]
        while self._take("&&" if self.is_double else "-a"):
            results.append(self._read_one(depth))
        return all(results)

    def _take(self, sign: str) -> bool:
        return self.waiting[-1:] == [sign] and bool(self.waiting.pop())

    def _read_one(self, depth: int) -> bool:
        require_shallow(depth)
        waiting = self.waiting
        if len(waiting) > 2 and waiting[-2] in _BINARY:
            return self._compare(self._expand(waiting.pop()), waiting.pop(), waiting.pop())
        if len(waiting) > 1 and self._take("!"):
            return not self._read_one(depth + 1)
        if len(waiting) > 1 and self._take("("):
            result = self.read_any(depth + 1)
            self._take(")")
            return result
        sign = waiting.pop() if len(waiting) > 1 and re.fullmatch(r"-[A-Za-z]", waiting[-1]) else "-n"
        return bool(waiting) and self._examine(sign, self._expand(waiting.pop()))

    def _expand(self, word: str) -> str:
        return unknowns.drop_unset(words.expand_text(word, self.shell) if self.is_double else word)

    def _examine(self, sign: str, value: str) -> bool:
        """Evaluate a unary test, such as -n or -f."""
        if sign in ("-n", "-z"):
            if unknowns.is_stand_in(value):
                return guess_result(self.shell, value, sign == "-n")
            return bool(value) == (sign == "-n")
        if sign == "-v":
            return bool(self.shell.look_up(value))
        if sign not in _FILE_TESTS or not unknowns.is_known(value):
            return guess_result(self.shell, f"{sign} {value}", True)
        path = self.shell.reading.locate_file(value, self.shell.call)
        result = bool(value) and (path in self.shell.reading.written or bool(_FILE_TESTS[sign](path)))
        if value:
            self.shell.note("assumption", f"looks for {value}, which is {'' if result else 'not '}on this machine")
        return result

    def _compare(self, left: str, sign: str, typed: str) -> bool:
        is_pattern = self.is_double and sign in ("=", "==", "!=", "=~")
        right = words.expand_pattern(typed, self.shell, is_regex=sign == "=~") if is_pattern else self._expand(typed)
        if not unknowns.is_known(left + right):
            # A status or a count is most often compared with what it should be.
            return guess_result(self.shell, f"{left} {sign} {right}", sign in ("!=", "-eq", "-ge", "-gt"))
        if sign in _NUMERIC:
            if not self.is_double and not all(re.fullmatch(r"\s*[-+]?\d+\s*", side) for side in (left, right)):
                return False
            numbers = [arithmetic.calculate(side, self.shell) for side in (left, right)]
            return None not in numbers and bool(_NUMERIC[sign](*numbers))
        if sign == "=~":
            return self._search(right, left)
        if is_pattern:
            return fnmatch.fnmatchcase(left, right) == (sign != "!=")
        if sign in _TEXTUAL:
            return bool(_TEXTUAL[sign](left, right))
        return guess_result(self.shell, f"{left} {sign} {right}", False)

    def _search(self, pattern: str, text: str) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                if _may_take_long(pattern, text):
                    return guess_result(self.shell, "a regular expression", True)
                match = re.search(pattern, text)
        except (re.error, OverflowError):
            return guess_result(self.shell, "a regular expression", True)
        groups = [match[0], *match.groups("")] if match else []
        self.shell.assign("BASH_REMATCH", {str(number): group for number, group in enumerate(groups)})
        return bool(match)


def _may_take_long(pattern: str, text: str) -> bool:
    """Return True if matching the pattern could backtrack for too long.

    Backtracking grows with the longest run of letters that the pattern's parts can match.
    """
    if len(pattern) + len(text) > 2000:
        return True
    letter = re.compile("|".join(_ATOM.findall(pattern)))
    run = max(map(len, "".join("x" if letter.fullmatch(each) else " " for each in text).split()), default=0)
    repeats = len(re.findall(r"[*+{?]", pattern))
    return bool((run + 1) ** repeats > 10**8 or (re.search(r"\)[*+{]", pattern) and run > 16))
