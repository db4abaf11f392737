"""The JSON Schema of sparkserve.toml, which follows from the options' declarations."""

from typing import Any

from sparkserve.core.entry_kinds import EntryKind
from sparkserve.core.options import DECLARATIONS, Declaration, Form

VERSION = 1
_TEXT = {"type": "string", "pattern": "^[^\\x00]+$"}
_WORD = {"type": ["string", "number"], "pattern": "^[^\\x00]*$", "description": 'Write text in quotes, such as "1".'}
_VARIABLE = {
    "pattern": "^[A-Za-z_][A-Za-z0-9_]*$",
    "description": "A variable's name has letters, digits and underscores.",
}
# By form: the schema of a value, and how to write one.
_FORMS: dict[Form, tuple[dict[str, Any], str]] = {
    "text": (_TEXT, "Write it in quotes."),
    "path": (_TEXT, "Write it in quotes."),
    "number": ({"type": ["integer", "string"]}, "Write a whole number."),
    "size": ({"type": ["integer", "string"]}, 'Write a size such as "60GiB".'),
    "switch": ({"type": "boolean"}, "Write true or false, without quotes."),
    "names": ({"type": "array", "items": _TEXT | {"description": "A name, in quotes."}}, 'Write a list: ["a", "b"].'),
    "words": ({"type": "array", "items": _WORD}, 'Write a list of words, such as ["--flag", "7"].'),
    "named paths": (
        {"type": "object", "additionalProperties": _TEXT | {"description": "A folder or a repo, in quotes."}},
        'Write a table, such as { sql = "./adapters/sql" }.',
    ),
    "variables": (
        {"type": "object", "propertyNames": _VARIABLE, "additionalProperties": _WORD},
        'Write a table, such as { MAX_JOBS = "2" }.',
    ),
}
_SECONDS = {"type": "number", "exclusiveMinimum": 0, "maximum": 10**8}
_SERVE: dict[str, dict[str, Any]] = {
    "host": _TEXT | {"description": 'Where the gateway listens, such as "0.0.0.0".'},
    "port": {"type": "integer", "minimum": 1, "maximum": 65535, "description": "Its port, from 1 to 65535."},
    "queue": {"type": "integer", "minimum": 1, "description": "How many requests may wait for a model, at least 1."},
    "hang_timeout": _SECONDS | {"description": "Seconds with no token, after which an engine is restarted."},
    "drain_timeout": _SECONDS | {"description": "Seconds that a request may run once its model is to be unloaded."},
    "tls_certificate": _TEXT | {"description": "The path of a PEM certificate, which turns TLS on."},
    "tls_key": _TEXT | {"description": "The path of its private key, unless the same file holds that."},
    "origins": {
        "type": "array",
        "items": {
            "type": "string",
            "pattern": "^[a-z][a-z0-9+.-]*://[^/*\\s]+/?$",
            "description": 'A site with no path, such as "https://chat.example.com".',
        },
        "description": 'A list of the sites whose pages may use the models, such as ["https://chat.example.com"].',
    },
}
_WORDS = _FORMS["words"][0] | {"minItems": 1}
_REMOTE_NAME = _TEXT | {"description": "What that server calls the model. By default, the entry's name."}
_URL = {"type": "string", "pattern": "^https?://[!-~]+$", "description": 'Write one such as "http://spark2:8000".'}
# By kind of entry: the keys that are its own, and the options that it shares with a model's entry.
OWN_KEYS: dict[EntryKind, dict[str, Any]] = {
    "command": {
        "command": _WORDS | {"description": 'A program and its arguments, such as ["prog", "--port", "{port}"].'},
        "health": {"type": "string", "pattern": "^/(?!/)[!-~]*$", "description": 'A path, such as "/health".'},
        "stop_command": _WORDS | {"description": 'What to run as it ends, such as ["docker", "stop", "comfy"].'},
        "pass_env": {"type": "array", "items": _TEXT | _VARIABLE, "description": 'Write a list: ["HF_TOKEN"].'},
        "interface_port": _SERVE["port"] | {"description": "A port, on which the gateway forwards all of it."},
        "remote_name": _REMOTE_NAME,
    },
    "url": {
        "url": _URL | {"type": ["string", "array"], "items": _URL, "minItems": 1},
        "remote_name": _REMOTE_NAME,
        "key_variable": _TEXT | _VARIABLE,
        "all_models": _FORMS["switch"][0] | {"description": "Serve every model that it lists. Write true or false."},
    },
}
SHARED_KEYS: dict[EntryKind, tuple[str, ...]] = {
    "command": ("aliases", "memory", "env", "ttl", "resident", "min_free", "port"),
    "url": ("aliases",),
}
_FIELDS = {"type": "object"}
_PRESET = {
    "model": _TEXT | {"description": "The name of an entry, in quotes."},
    "set": _FIELDS | {"description": "Fields that outrank the request's, such as { temperature = 0.6 }."},
    "default": _FIELDS | {"description": "Fields for a request that lacks them, such as { min_p = 0.05 }."},
    "drop": _FORMS["names"][0] | {"description": 'Fields to take out of a request, such as ["top_k"].'},
}


def build_schema() -> dict[str, Any]:
    keys = {name: {"$ref": f"#/$defs/{name}"} for name in DECLARATIONS}
    shared = {name: key for name, key in keys.items() if not DECLARATIONS[name].per_model}
    model = _TEXT | {"description": 'A folder, a .gguf file, or "org/name[:QUANT][@revision]".'}
    entry = _describe_table('A [models.NAME] table with at least model = "org/name".', {"model": model, **keys})
    entry |= {"required": ["model"]}
    for kind in reversed(OWN_KEYS):
        own = OWN_KEYS[kind] | {name: keys[name] for name in SHARED_KEYS[kind]}
        table = _describe_table(f"A [models.NAME] table with {kind}.", own)
        entry = {"if": {"type": "object", "required": [kind]}, "then": table, "else": entry}
    preset = _describe_table('A [presets.NAME] table with at least model = "ENTRY".', _PRESET)
    top = {
        "version": {"const": VERSION, "description": f"The format of this file. Write version = {VERSION}."},
        "defaults": _describe_table("A [defaults] table, with options for every model.", shared),
        "serve": _describe_table("A [serve] table, with the gateway's address and limits.", _SERVE),
        "models": {
            "type": "object",
            "description": "A [models.NAME] table for each model.",
            "additionalProperties": entry,
        },
        "presets": {
            "type": "object",
            "description": "A [presets.NAME] table for each name under which the gateway changes requests.",
            "additionalProperties": preset | {"required": ["model"]},
        },
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "sparkserve.toml",
        **_describe_table("Named models, and the defaults that they share.", top),
        "$defs": {name: _describe_option(declaration) for name, declaration in DECLARATIONS.items()},
    }


def _describe_table(description: str, properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "description": description, "additionalProperties": False, "properties": properties}


def _describe_option(declaration: Declaration) -> dict[str, Any]:
    schema, hint = _FORMS[declaration.form]
    return schema | {"description": f"{declaration.help} {hint}"}
