"""Parses a script's statements with tree-sitter.

The grammar is given the script's outline, in which every word but a keyword is `x` and redirects are left out. On the
text itself it misreads too much that launch scripts do: JSON in `${X:-...}`, a backquoted comment, a flag after a
redirect, or `&` after a here-document.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sparkserve.launchfiles.shell.bash import pasted, tokens
from sparkserve.launchfiles.shell.bash.tokens import Token
from sparkserve.launchfiles.shell.caveats import Place
from sparkserve.launchfiles.shell.invocation import explain_limit

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

_BEFORE_COMMAND = frozenset({"if", "then", "elif", "else", "while", "until", "do", "{", "!"})
_KEYWORDS = _BEFORE_COMMAND | {"fi", "done", "esac", "}", "for", "select", "case", "function"}
# By keyword, those that may follow the name after it, as in `for x in`.
_AFTER_NAME = {"for": ("in", "do"), "select": ("in", "do"), "case": ("in", "do"), "function": ("{",)}
_MOST_TOKENS = 50_000


@dataclass(frozen=True)
class Statement:
    node: "Node"
    tokens: Sequence[Token]  # of the whole script
    offsets: Sequence[int]  # of each token in the outline

    @property
    def kind(self) -> str:
        return self.node.type

    @property
    def token(self) -> Token:
        return self.tokens[self._index]

    @property
    def children(self) -> list["Statement"]:
        return [Statement(child, self.tokens, self.offsets) for child in self.node.children]

    def list_field(self, name: str) -> list["Statement"]:
        return [Statement(child, self.tokens, self.offsets) for child in self.node.children_by_field_name(name)]

    def list_tokens(self) -> list[Token]:
        """List the words and redirects of a simple command."""
        following = (self.tokens[index] for index in range(self._index, len(self.tokens)))
        return list(itertools.takewhile(lambda token: token.kind in ("word", "redirect"), following))

    def find_fault(self) -> Place | None:
        """Return the place of the first syntax error, or None if there is none."""
        found = self
        while faulty := next((child for child in found.children if child.node.has_error), None):
            found = faulty
        return found.token.place if self.node.has_error else None

    @property
    def _index(self) -> int:
        return max(bisect.bisect_right(self.offsets, self.node.start_byte) - 1, 0)


@functools.lru_cache(maxsize=256)
def parse(text: str, place: Place, is_pasted: bool = False) -> Statement:
    scanned = list(itertools.islice(tokens.scan(text, place, pasted.NOISE if is_pasted else None), _MOST_TOKENS + 1))
    if len(scanned) > _MOST_TOKENS:
        raise explain_limit(f"has a script of more than {_MOST_TOKENS:,} words")
    found = pasted.mend(scanned) or [Token("newline", "\n", place)]
    outline = [f"{shape} " for shape in _outline_tokens(found)]
    offsets = list(itertools.accumulate(map(len, outline[:-1]), initial=0))
    return Statement(_load_parser().parse("".join(outline).encode()).root_node, found, offsets)


def _outline_tokens(found: Sequence[Token]) -> Iterator[str]:
    """Yield each token as the grammar is to see it.

    A keyword counts only where a command may start, so the `done` of `echo done` is a word.
    """
    before = ["\n", "\n"]  # the last two shapes
    for token in found:
        may_start = before[1] not in ("x", "for", "select", "case", "function", "in")
        if token.kind == "word":
            is_second = before[1] == "x" and token.text in _AFTER_NAME.get(before[0], ())
            shape = token.text if is_second or (may_start and token.text in _KEYWORDS) else "x"
        elif token.kind == "redirect":
            shape = "x" if may_start and before[1] not in ("fi", "done", "esac", "}", ")") else ""
        else:
            shape = token.text
        before = [before[1], shape] if shape else before
        yield shape


@functools.cache
def _load_parser() -> "Parser":
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
