"""A `fix:` line is a next step, and not one more statement."""

import ast
import re
from pathlib import Path

import sparkserve

POSITIONS = {"Finding": 3, "InputError": 1, "SparkserveError": 1}
STATEMENT = re.compile(r"(It|Its|They|Their|The|This|That|Each|An?|Doubts) ")


def find_fix(node):
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "fix":
        return node.value
    if isinstance(node, ast.Call) and (position := POSITIONS.get(ast.unparse(node.func))):
        return next(iter(node.args[position:]), None)
    return None


def list_fixes():
    for path in Path(sparkserve.__file__).parent.rglob("*.py"):
        for fix in map(find_fix, ast.walk(ast.parse(path.read_text()))):
            if isinstance(fix, ast.Constant | ast.JoinedStr):
                yield ast.unparse(fix).removeprefix("f")[1:-1]


def test_no_fix_is_only_statements():
    fixes = list(list_fixes())
    assert len(fixes) > 100
    assert [fix for fix in fixes if all(map(STATEMENT.match, re.split(r"[.:;] |, so ", fix)))] == []
