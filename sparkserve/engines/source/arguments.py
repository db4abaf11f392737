"""Flags, from the arguments that an engine gives to argparse's `add_argument`."""

import ast
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from sparkserve.core.table import Flag, JsonValue
from sparkserve.engines.source.modules import Term
from sparkserve.engines.source.values import follow_name, list_items, list_strings

Keywords = Mapping[str, Term]

_BARE_ACTIONS = {"append_const", "count", "help", "store_const", "store_false", "store_true", "version"}


def list_spellings(terms: Iterable[Term]) -> list[str]:
    """List the string constants that some expressions hold, in order, such as the names of a flag."""
    nodes = (item.node for term in terms for item in list_items(term))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def spell_field(field: str) -> str:
    return "--" + field.replace("_", "-")


def read_keywords(term: Term) -> dict[str, Term]:
    """Return the named arguments of a call, or the entries of a dict."""
    match term.node:
        case ast.Call(keywords=named):
            return {keyword.arg: term.at(keyword.value) for keyword in named if keyword.arg}
        case ast.Dict(keys=keys, values=values):
            entries = zip(keys, values, strict=True)
            return {str(key.value): term.at(value) for key, value in entries if isinstance(key, ast.Constant)}
    return {}


def is_set(options: Keywords, name: str, value: bool) -> bool:
    """Return True if a keyword argument is given as exactly this boolean."""
    return name in options and list_strings([options[name]]) == (str(value),)


def declare_flags(
    names: list[str], options: Keywords, implied: Flag | None = None, *, prefer: Collection[str] = ()
) -> dict[str, Flag]:
    """Return the flags that one `add_argument` call makes. `implied` holds where its options say nothing."""
    long = [name for name in names if name.startswith("--")]
    if not long:
        return {}
    key = next((name for name in long if name in prefer), long[0])
    flag = replace(implied or Flag(), aliases=tuple(name for name in names if name != key))
    if "choices" in options:
        flag = replace(flag, choices=list_strings([options["choices"]]))
    if any(options[name].name == "loads" for name in ("type", "type_parser") if name in options):
        flag = replace(flag, json=flag.json or JsonValue())
    action = follow_name(options["action"])[0] if "action" in options else None
    if action and action.name == "BooleanOptionalAction":
        return add_negation({key: replace(flag, takes="nothing")})
    if action and _BARE_ACTIONS.intersection(list_strings([action])):
        return {key: replace(flag, takes="nothing")}
    nargs = options.get("nargs") or (action and _find_own_nargs(action))
    return {key: _apply_nargs(flag, nargs) if nargs else flag}


def add_negation(flags: Mapping[str, Flag]) -> dict[str, Flag]:
    """Return the flags, each with its --no- form."""
    both: dict[str, Flag] = {}
    for key, flag in flags.items():
        first, *others = ("--no-" + name[2:] for name in (key, *flag.aliases) if name.startswith("--"))
        both |= {key: flag, first: Flag("nothing", tuple(others))}
    return both


def _find_own_nargs(action: Term) -> Term | None:
    """Return the nargs that a custom action sets itself, as its constructor's default or in the call to its base."""
    for constructor in action.member("__init__"):
        if isinstance(constructor.node, ast.FunctionDef):
            signature = constructor.node.args
            for parameter, default in zip(reversed(signature.args), reversed(signature.defaults), strict=False):
                if parameter.arg == "nargs":
                    return constructor.at(default)
            for call, scope in constructor.calls("__init__"):
                return read_keywords(scope.at(call)).get("nargs")
    return None


def _apply_nargs(flag: Flag, nargs: Term) -> Flag:
    match follow_name(nargs)[0].node:
        case ast.Constant(value=0):
            return replace(flag, takes="nothing")
        case ast.Constant(value=None | 1):
            return replace(flag, takes="one")
        case ast.Constant(value="?") | ast.Attribute(attr="OPTIONAL"):
            return replace(flag, takes="optional")
    return replace(flag, takes="many")
