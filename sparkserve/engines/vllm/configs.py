"""Reads what vLLM's JSON flags may hold from the pydantic classes that validate them."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from sparkserve.core.table import JsonValue
from sparkserve.engines.source.arguments import is_set, read_keywords
from sparkserve.engines.source.modules import Term, get_name, list_statements
from sparkserve.engines.source.values import get_type_name, list_alternatives, list_members, list_strings

_JSON_TYPES = {
    "bool": "boolean",
    "int": "integer",
    "float": "number",
    "str": "string",
    "dict": "object",
    "list": "array",
    "set": "array",
    "tuple": "array",
}
_DEEPEST = 3
_WORD = re.compile(r"[\w-]+")  # some enums have the path of a class for a value


def list_fields(classes: list[Term]) -> dict[str, Term]:
    """Return the annotations of the fields that a user can set in a config."""
    return {
        name: hint
        for config in classes
        for name, hint in config.fields().items()
        if not name.startswith("_") and not any(is_set(read_keywords(d), "init", False) for d in config.member(name))
    }


def describe_type(hint: Term, depth: int = 0) -> JsonValue:
    """Return the JSON values that an annotation allows. One that cannot be read in full allows any."""
    if any(get_name(node) == "SkipValidation" for node in ast.walk(hint.node)):
        return JsonValue()
    options = [_describe_option(each, depth) for each in list_alternatives(hint) if get_type_name(each) != "None"]
    if JsonValue() in options:
        return JsonValue()
    types = sorted({name for option in options for name in option.types})
    choices = () if "string" in types else sorted({name for option in options for name in option.choices})
    objects = [option.keys for option in options if "object" in option.types]
    return JsonValue(tuple(types), tuple(choices), objects[0] if len(objects) == 1 else {})


def _describe_option(hint: Term, depth: int) -> JsonValue:
    name = get_type_name(hint)
    if name in _JSON_TYPES:
        return JsonValue((_JSON_TYPES[name],))
    if name == "Literal":
        return JsonValue(choices=list_strings([hint]))
    if not isinstance(hint.node, ast.ClassDef):
        return JsonValue()
    bases = {get_name(base) for base in hint.node.bases}
    if any(base.endswith("Enum") for base in bases):
        values = [getattr(node, "value", None) for node in list_statements(hint.node) if isinstance(node, ast.Assign)]
        constants = [str(each.value) for each in values if isinstance(each, ast.Constant) and each.value is not None]
        return JsonValue(choices=(*list_members([hint]), *filter(_WORD.fullmatch, constants)))
    if any(get_name(decorator) == "config" for decorator in hint.node.decorator_list):  # it forbids other keys
        return JsonValue(("object",), keys=_describe_keys(hint, depth + 1) if depth < _DEEPEST else {})
    return JsonValue(("object",)) if "dict" in bases else JsonValue()


def _describe_keys(config: Term, depth: int) -> dict[str, JsonValue]:
    if any(_list_converters(config, "model_validator")):
        return {}
    keys = {name: describe_type(hint, depth) for name, hint in sorted(list_fields([config]).items())}
    for names, function in _list_converters(config, "field_validator"):
        for name in keys.keys() if "*" in names else keys.keys() & names:
            keys[name] = _widen(keys[name], function)
    return keys


def _list_converters(config: Term, decorator: str) -> Iterator[tuple[tuple[str, ...], ast.FunctionDef]]:
    """Yield the validators that may convert a value before its type is checked, each with its fields."""
    for function in list_statements(config.node):
        if isinstance(function, ast.FunctionDef) and "skip_none" not in function.name:
            for call in function.decorator_list:
                if isinstance(call, ast.Call) and get_name(call) == decorator:
                    mode = read_keywords(config.at(call)).get("mode")
                    if mode and list_strings([mode]) != ("after",):
                        yield list_strings(map(config.at, call.args)), function


def _widen(value: JsonValue, converter: ast.FunctionDef) -> JsonValue:
    """Return what a converted field allows: its names and any word that the converter knows, or else any type."""
    if not value.choices:
        return JsonValue(keys=value.keys)
    texts = (node.value for line in converter.body for node in ast.walk(line) if isinstance(node, ast.Constant))
    words = {text for text in texts if isinstance(text, str) and text.isidentifier() and text != "_"}
    return replace(value, choices=tuple(sorted({*value.choices, *words})))
