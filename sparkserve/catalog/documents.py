"""Reads TOML that people write, and says what is wrong with it by file and key."""

import json
import re
import time
from pathlib import Path
from typing import Any

from sparkserve import disk
from sparkserve.catalog import folders
from sparkserve.core.errors import InputError, suggest

_DEEPEST = 50
_TYPE_NAMES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a table",
    "null": "nothing",
}
# tomllib takes quadratic time over the parts of one key, so a very long one is refused first.
_LONG_KEY = re.compile(
    rf"""^[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{_DEEPEST}}}""", re.MULTILINE
)


def parse(path: Path) -> dict[str, Any]:
    return parse_text(disk.read_text(path), path)


def parse_text(text: str, path: Path) -> dict[str, Any]:
    import tomllib

    too_deep = InputError(
        f"{path} nests more than {_DEEPEST} deep, which is the limit.", "Check that it is the right file."
    )
    if _LONG_KEY.search(text):
        raise too_deep
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomllib.TOMLDecodeError as error:
        fix = 'Correct that line. Text needs straight quotes, as in context = "32K".'
        if str(error).startswith("Cannot"):  # overwrite a value, or declare a table twice
            fix = "That key or table is given twice. Keep one of them."
        raise InputError(f"{path} is not valid TOML: {error}.", fix) from None
    except ValueError:  # Python refuses to convert thousands of digits
        raise _explain_long_number(path) from None
    values: list[Any] = [document]
    for _ in range(_DEEPEST):  # one level at a time
        values = [child for value in values for child in _list_children(value)]
        if any(isinstance(value, int) and abs(value) >= 2**63 for value in values):
            raise _explain_long_number(path)
    if values:
        raise too_deep
    return document


def stamp_file(path: Path) -> object:
    """Return a value that changes when a file does, as the key under which to cache what was read from it."""
    try:
        status = path.stat()
    except OSError:
        return object()
    # Two writes within one tick of the file system's clock get the same time, so a fresh file's bytes count too.
    is_fresh = path.is_file() and status.st_size < 2**24 and time.time() - status.st_ctime < 0.05
    return status.st_ino, status.st_size, status.st_ctime_ns, hash(path.read_bytes()) if is_fresh else None


def _list_children(value: object) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _explain_long_number(path: Path) -> InputError:
    message = f"{path} is not valid TOML: a number is too large for 64 bits."
    return InputError(message, "Correct it, or put it in quotes.")


def load_schema(name: str) -> dict[str, Any]:
    """Load a JSON schema from profiles/schemas."""
    return dict(json.loads((folders.locate_shipped("profiles") / "schemas" / f"{name}.json").read_text()))


def validate(document: dict[str, Any], schema: dict[str, Any], path: Path) -> None:
    """Raise InputError if a document breaks its schema. A pass is cached, since jsonschema is slow to import."""
    disk.cache_result("valid", (schema, document), bool, lambda: _check_schema(document, schema, path))


def _check_schema(document: dict[str, Any], schema: dict[str, Any], path: Path) -> bool:
    import jsonschema

    formats = jsonschema.FormatChecker(["regex"])
    errors = jsonschema.Draft202012Validator(schema, format_checker=formats).iter_errors(document)
    # A misspelt key is told first, since it often causes the other errors.
    error = min(errors, key=lambda error: error.validator != "additionalProperties", default=None)
    if error is None:
        return True
    rule: Any = error.schema
    key = re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", ".".join(map(str, error.absolute_path)))  # as in rule[2].when
    if error.validator == "additionalProperties" and isinstance(error.instance, dict):
        known = rule.get("properties", {})
        unknown = next(name for name in error.instance if name not in known)
        place = f"{key}.{unknown}" if key else unknown
        raise InputError(f"{path}: unknown key {place}.", suggest(unknown, known))
    if error.validator == "pattern" and error.instance == "":
        fix = "Give it a value, or take it out."
    elif "enum" in rule:
        fix = suggest(str(error.instance), map(str, rule["enum"]))
    else:
        fix = rule.get("description", "Correct that entry.")
    raise InputError(f"{path}: {key or 'at the top'}: {_describe_violation(error)}.", fix)


def _describe_violation(error: Any) -> str:
    """Return what is wrong with a value. jsonschema's own messages quote the schema, regular expressions and all."""
    value, wanted = error.instance, error.validator_value
    shown = json.dumps(value, ensure_ascii=False, default=str)[:120]
    match error.validator:
        case "required":
            return f"the key {next(name for name in wanted if name not in value)} is missing"
        case "type":
            names = [_TYPE_NAMES[name] for name in ([wanted] if isinstance(wanted, str) else wanted)]
            return f"{shown} is not {' or '.join(names)}"
        case "pattern" | "minLength" | "minItems" | "minProperties" if not value:
            return "it is empty"
        case "pattern" if "\0" in value:
            return "it holds a NUL character"
        case "format":
            return f"{shown} is not a valid regular expression"
        case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
            return str(error.message)
    return f"{shown} is not allowed there"
