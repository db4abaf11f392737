"""Reads an SGLang release's table from its source."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from sparkserve.core.table import Flag, Table
from sparkserve.engines.behaviours import read_behaviours, read_defaults
from sparkserve.engines.sglang import behaviours
from sparkserve.engines.source.arguments import (
    Keywords,
    declare_flags,
    is_set,
    list_spellings,
    read_keywords,
    spell_field,
)
from sparkserve.engines.source.modules import Package, Term, get_name, list_statements, parse, read
from sparkserve.engines.source.values import (
    follow_name,
    get_type_name,
    list_alternatives,
    list_items,
    list_members,
    list_parameters,
    list_strings,
)

# Releases disagree on which spelling comes first, and a flag needs one name in all of them.
_KEYS = ("--tp-size", "--pp-size", "--dp-size", "--ep-size", "--model-path", "--fp4-gemm-backend")


def extract(package: Path, release: str) -> Table:
    source = Package(package, "sglang")
    flags: dict[str, Flag] = {}
    for names, options, implied in _list_declarations(source):
        if "error_message" not in options:  # which marks a flag that is kept only to be refused
            flags |= declare_flags(names, options, implied, prefer=_KEYS)
    if not flags:
        raise ValueError(f"found no SGLang flags in {package}")
    return Table(
        engine="sglang",
        release=release,
        flags=dict(sorted(flags.items())),
        variables=list_members(source.module("srt/environ.py").member("Envs")),
        architectures=tuple(sorted(set(_list_architectures(source)))),
        model_types=tuple(sorted(set(_list_model_types(source)))),
        speculative_methods=flags.get("--speculative-algorithm", Flag()).choices or _list_algorithms(source),
        behaviours=read_behaviours(package, behaviours.ALL),
        defaults=read_defaults(package, behaviours.DEFAULT_FILES, behaviours.DEFAULTS),
    )


def _list_declarations(source: Package) -> Iterator[tuple[list[str], Keywords, Flag]]:
    """Yield each flag's spellings, its argparse options, and what its type implies.

    Early releases call argparse for every flag. Later ones annotate a field for most.
    """
    server = source.module("srt/server_args.py")
    modules = (server, *source.search("class ", "srt/arg_groups/fields/*.py"))
    statements = (module.at(node) for module in modules for node in list_statements(module.node))
    groups = [each for each in statements if isinstance(each.node, ast.ClassDef)]
    # Some groups are defined in other modules, and only listed here.
    groups += [group for listed in server.member("_INPUT_NAMESPACES") for group in list_items(listed)]
    for field, hint in {field: hint for group in groups for field, hint in group.fields().items()}.items():
        if (options := _read_field_options(hint)) is not None:
            yield _declare_field(field, list_parameters(hint)[0], options)
    for call, function in server.calls("add_argument"):
        yield list_spellings(map(function.at, call.args)), read_keywords(function.at(call)), Flag()


def _read_field_options(hint: Term) -> Keywords | None:
    """Return a field's argparse options, or None if it is no flag. A flag has an `Arg(...)` or a help text."""
    for note in list_parameters(hint)[1:] if get_type_name(hint) == "Annotated" else ():
        if note.name == "Arg":
            options = read_keywords(note)
            return None if is_set(options, "no_cli", True) else options
        if not isinstance(note.node, ast.Call):
            return {}
    return None


def _declare_field(field: str, hint: Term, options: Keywords) -> tuple[list[str], Keywords, Flag]:
    names = list_spellings([options["cli_name"]]) if "cli_name" in options else [spell_field(field)]
    names += list_spellings([options["aliases"]]) if "aliases" in options else []
    if "action" in options:  # the type then plays no part
        extra = read_keywords(options["action_kwargs"]) if "action_kwargs" in options else {}
        return names, {"action": options["action"], **extra}, Flag()
    match [get_type_name(option).lower() for option in list_alternatives(hint) if get_type_name(option) != "None"]:
        case ["bool"]:
            return names, {}, Flag("nothing")
        case ["literal"]:
            return names, options, Flag(choices=list_strings(list_alternatives(hint)))
        case ["list"] if "type_parser" not in options:
            return names, options, Flag("many")
    return names, options, Flag()


def _list_algorithms(source: Package) -> tuple[str, ...]:
    names = set(list_members(source.module("srt/speculative/spec_info.py").member("SpeculativeAlgorithm"))) - {"NONE"}
    return tuple(sorted(names | {"NEXTN"})) if names else ()  # NEXTN is another name for EAGLE


def _list_architectures(source: Package) -> Iterator[str]:
    for path in source.root.glob("srt/models/*.py"):
        text = read(path)
        if path.name == "registry.py" or "EntryClass" not in text:
            continue
        # Parsing every model takes seconds, and most files end by naming classes that they define.
        tail = parse(text[text.find("\nEntryClass") :])
        nodes = (node for statement in tail.body for node in ast.walk(statement))
        names = {node.id for node in nodes if isinstance(node, ast.Name)} - {"EntryClass"}
        if names and names <= set(re.findall(r"\nclass (\w+)", text)):
            yield from names
        else:
            yield from (item.name for entry in source.module(path).member("EntryClass") for item in list_items(entry))


def _list_model_types(source: Package) -> Iterator[str]:
    places = ("srt/configs/*.py", "srt/hf_transformers/*.py", "srt/utils/hf_transformers*.py", "srt/utils/hf_*/*.py")
    for module in source.search(".register(", *places):
        for call, scope in module.calls("register"):
            match call:
                case ast.Call(ast.Attribute(owner), [key, *_]) if get_name(owner) in ("AutoConfig", "CONFIG_MAPPING"):
                    yield from list_spellings(follow_name(scope.at(key)))
