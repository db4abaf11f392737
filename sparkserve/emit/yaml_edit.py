"""Changes some keys of a YAML file in one pass, and leaves every other line, comments included, as it was."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sparkserve.catalog import yaml_text
from sparkserve.catalog.yaml_text import Map, Text
from sparkserve.emit import quoting

# By key: the lines of the key and its value, with no indent, or the changes below it. No lines remove the key.
Changes = Mapping[str, "str | Changes"]
_Splice = tuple[int, int, str]  # the first line to replace, the line after the last, and the new text
_LINE = re.compile(r"[^\n\x85\u2028\u2029]*.", re.DOTALL)  # as YAML counts lines


class NotEditable(Exception):
    pass


class Document:
    def __init__(self, text: str, name: object) -> None:
        self.lines = _LINE.findall(text if text.endswith("\n") or not text else text + "\n")
        self.name = name
        root, *more = yaml_text.load_all(text, name) or [None]
        if more or not isinstance(root, Map | None):
            raise NotEditable("it is not a mapping")
        self.root = Map() if root is None else root

    def extract_block(self, *path: str) -> str:
        """Return the lines of a key and its value, without their indent."""
        parent = yaml_text.get_mapping(self.root, *path[:-1])
        if not isinstance(parent, Map) or parent.is_flow or path[-1] not in parent.own_keys:
            raise NotEditable(f"{'.'.join(path)} is not written with one key to a line")
        key = parent.own_keys[path[-1]]
        return re.sub(rf"(?m)^ {{{key.column}}}", "", "".join(self.lines[key.line : self._find_end(key)]))

    def apply(self, changes: Changes) -> str:
        """Return the text with the changes made. Raise NotEditable if they would change anything else."""
        lines = list(self.lines)
        # From the end, so that line numbers hold. Of two at one place, the deeper comes first in the file.
        splices = sorted(self._list_splices(self.root, None, changes), key=lambda splice: splice[0])
        for start, end, text in reversed(splices):
            lines[start:end] = [text]
        text = "".join(lines)
        # An anchor that another entry shares, or a layout that the edits misread, shows up here.
        if Document(text, self.name).root != _predict_result(self.root, changes):
            raise NotEditable("an edit would change other entries too")
        return text

    def _list_splices(self, value: object, owner: Text | None, changes: Changes) -> Iterator[_Splice]:
        if value and (not isinstance(value, Map) or value.is_flow or not value.own_keys):
            raise NotEditable(f"{owner or 'the file'} is not written with one key to a line")
        keys = value.own_keys if isinstance(value, Map) else {}
        for name, change in changes.items():
            if name in keys and isinstance(change, str):
                yield self._replace_key(keys[name], change)
            elif name in keys and not isinstance(change, str):
                yield from self._list_splices(yaml_text.get_mapping(value)[name], keys[name], change)
        if not (new := _lay_out_keys({name: change for name, change in changes.items() if name not in keys})):
            return
        if keys:
            last = max(keys.values(), key=lambda key: key.line)
            yield self._find_end(last), self._find_end(last), textwrap.indent(new, " " * last.column)
        elif owner:
            line = re.sub(r":[ \t]+(\{ *\}|\[ *\]|null|~)", ":", self.lines[owner.line], count=1)
            yield owner.line, owner.line + 1, line + textwrap.indent(new, " " * (owner.column + 2))
        else:
            yield len(self.lines), len(self.lines), new

    def _replace_key(self, key: Text, block: str) -> _Splice:
        end, old = self._find_end(key), self.lines[key.line]
        is_number = end == key.line + 1 and re.fullmatch(r"\w+: \d+\n", block) and re.search(r": +\d+\s", old)
        if is_number:  # only the digits change, which keeps a comment beside them
            return key.line, end, re.sub(r"(: +)\d+", rf"\g<1>{block.split()[1]}", old, count=1)
        return key.line, end, textwrap.indent(block, " " * key.column)

    def _find_end(self, key: Text) -> int:
        """Return the line after a key's value. A comment that is not indented belongs to what follows."""
        end = key.line + 1
        for number in range(end, len(self.lines)):
            line = self.lines[number]
            indent, content = len(line) - len(line.lstrip(" ")), line.strip()
            if content and (indent > key.column or (indent == key.column and re.match(r"-(\s|$)|[\]}]", content))):
                end = number + 1
            elif content and not content.startswith("#"):
                break
        return end


def format_list(key: str, values: Sequence[str]) -> str:
    return f"{key}: [{', '.join(map(quoting.quote_for_yaml, values))}]\n"


def _lay_out_keys(changes: Changes) -> str:
    """Return the lines of keys that are new."""
    blocks = []
    for name, change in changes.items():
        if isinstance(change, str):
            blocks.append(change)
        elif inner := _lay_out_keys(change):
            blocks.append(f"{name}:\n{textwrap.indent(inner, '  ')}")
    return "".join(blocks)


def _predict_result(value: object, changes: Changes) -> dict[str, Any]:
    """Return what the document should hold afterwards. Mappings that anchors share stay as they are."""
    result = dict(yaml_text.get_mapping(value))
    for name, change in changes.items():
        if isinstance(change, str):
            result.pop(name, None)
            result |= Document(change, "An entry").root
        elif (inner := _predict_result(result.get(name), change)) or result.get(name):
            result[name] = inner or None
    return result
