"""Bash's arithmetic on 64-bit integers."""

import operator
import re
from collections.abc import Callable

from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash.state import Shell
from sparkserve.launchfiles.shell.invocation import require_shallow

_TOKEN = re.compile(r"[\w#]+|\+\+|--|\*\*|(?:<<|>>|[-+*/%&|^<>=!])=|<<|>>|&&|\|\||\S")


def _divide(left: int, right: int) -> int:
    quotient = abs(left) // abs(right)
    return quotient if (left < 0) == (right < 0) else -quotient


# From the loosest to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda left, right: left - right * _divide(left, right)},
    {"**": lambda left, right: pow(left, right, 2**64)},
]
_BINARY = {sign: (level, function) for level, signs in enumerate(_LEVELS) for sign, function in signs.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}
_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=")


def calculate(text: str, shell: Shell) -> int | None:
    """Evaluate an arithmetic expression. Return None where a value is not known, or bash would fail."""
    try:
        return _Expression(text, shell, 0).read_all()
    except (ValueError, ZeroDivisionError):
        return None


class _Expression:
    def __init__(self, text: str, shell: Shell, depth: int) -> None:
        self.waiting = _TOKEN.findall(unknowns.drop_unset(text))[::-1]
        self.shell, self.depth = shell, depth
        self.is_skipped = False  # in the side of && or ?: that is not taken
        shell.reading.spend(1 + len(self.waiting) // 4)

    def read_all(self) -> int:
        value = self._read_assignment() if self.waiting else 0
        while self._take(","):
            value = self._read_assignment()
        if self.waiting:
            raise ValueError(self.waiting[-1])
        return value

    def _take(self, *signs: str) -> str | None:
        """Consume and return the next token if it is one of `signs`."""
        return self.waiting.pop() if self.waiting and self.waiting[-1] in signs else None

    def _read_assignment(self) -> int:
        if len(self.waiting) > 2 and self.waiting[-2] in _ASSIGNMENTS:
            name, sign = self.waiting.pop(), self.waiting.pop()[:-1]
            value = self._descend(self._read_assignment)
            return self._store(name, self._apply(sign, self._load(name), value) if sign else value)
        value = self._read_binary(0)
        if not self._take("?"):
            return value
        first = self._descend(self._read_assignment, skip=not value)
        if not self._take(":"):
            raise ValueError("?")
        second = self._descend(self._read_assignment, skip=bool(value))
        return first if value else second

    def _read_binary(self, loosest: int) -> int:
        value = self._read_operand()
        while self.waiting and self.waiting[-1] in _BINARY and _BINARY[self.waiting[-1]][0] >= loosest:
            sign = self.waiting.pop()
            level = _BINARY[sign][0] if sign == "**" else _BINARY[sign][0] + 1
            is_decided = sign == ("||" if value else "&&")
            value = self._apply(sign, value, self._descend(self._read_binary, level, skip=is_decided))
        return value

    def _read_operand(self) -> int:
        if sign := self._take(*_UNARY):
            return int(_UNARY[sign](self._descend(self._read_operand)))
        if self._take("("):
            value = self._descend(self._read_assignment)
            if not self._take(")"):
                raise ValueError("(")
            return value
        step = self._take("++", "--")
        word = self.waiting.pop() if self.waiting else ""
        if not word.isidentifier():
            return _read_number(word)
        value = self._load(word)
        if step:
            return self._store(word, self._apply(step[0], value, 1))
        if step := self._take("++", "--"):
            self._store(word, self._apply(step[0], value, 1))
        return value

    def _descend(self, read: Callable[..., int], *arguments: int, skip: bool = False) -> int:
        """Call `read` one level deeper. With `skip`, what it parses has no effect."""
        was_skipped, self.is_skipped = self.is_skipped, self.is_skipped or skip
        self.depth += 1
        require_shallow(self.depth)
        value = read(*arguments)
        self.depth, self.is_skipped = self.depth - 1, was_skipped
        return value

    def _apply(self, sign: str, left: int, right: int) -> int:
        return 0 if self.is_skipped else (_BINARY[sign][1](left, right) + 2**63) % 2**64 - 2**63

    def _load(self, name: str) -> int:
        index = str(self._descend(self._read_assignment)) if self._take("[") else "0"
        self._take("]")
        if self.depth > 20:  # a variable that names itself
            raise ValueError(name)
        return _Expression(self.shell.look_up(name).get(index, ""), self.shell, self.depth + 1).read_all()

    def _store(self, name: str, value: int) -> int:
        if not self.is_skipped:
            self.shell.assign(name, {"0": str(value)})
        return value


def _read_number(word: str) -> int:
    base, _, digits = word[:70].rpartition("#")
    if base:
        return int(digits, int(base[:2]))
    return int(digits, 16 if digits[:2].lower() == "0x" else 8 if digits.startswith("0") else 10)
