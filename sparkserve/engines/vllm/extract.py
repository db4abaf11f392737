"""Reads a vLLM release's table from its source."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sparkserve.core.table import Flag, JsonValue, Table
from sparkserve.engines.behaviours import read_behaviours, read_defaults
from sparkserve.engines.source.arguments import (
    Keywords,
    add_negation,
    declare_flags,
    list_spellings,
    read_keywords,
    spell_field,
)
from sparkserve.engines.source.modules import Package, Term, get_name, list_statements
from sparkserve.engines.source.values import (
    follow_name,
    get_type_name,
    list_alternatives,
    list_members,
    list_parameters,
    list_strings,
)
from sparkserve.engines.vllm import behaviours
from sparkserve.engines.vllm.configs import describe_type, list_fields


def extract(package: Path, release: str) -> Table:
    source = Package(package, "vllm")
    flags = _list_flags(source)
    if not flags:
        raise ValueError(f"found no vLLM flags in {package}")
    if source.search('"--disable-"', "utils/argparse_utils.py"):
        flags = {name: _add_opposite(name, flag) for name, flag in flags.items()}
    for name, choices in _list_late_choices(source).items():
        if name in flags and not flags[name].choices:
            flags[name] = replace(flags[name], choices=choices)
    draft = flags.get("--speculative-config")
    if draft and draft.json and source.search('"_"): v for k, v in self.speculative_config', "engine/arg_utils.py"):
        flags["--speculative-config"] = replace(draft, json=replace(draft.json, takes_dashes=True))
    speculative = list_fields(source.module("config/speculative.py").member("SpeculativeConfig"))
    return Table(
        engine="vllm",
        release=release,
        flags=dict(sorted(flags.items())),
        variables=list_strings(source.module("envs.py").member("environment_variables")),
        architectures=list_strings(source.module("model_executor/models/registry.py").member("_VLLM_MODELS")),
        model_types=list_strings(source.module("transformers_utils/config.py").member("_CONFIG_REGISTRY")),
        speculative_methods=_list_literals(speculative.get("method")),
        speculative_keys=tuple(sorted(speculative)),
        behaviours=read_behaviours(package, behaviours.ALL),
        defaults=read_defaults(package, behaviours.DEFAULT_FILES, behaviours.DEFAULTS),
    )


def _list_flags(source: Package) -> dict[str, Flag]:
    flags: dict[str, Flag] = {}
    servers = source.search("def make_arg_parser", "entrypoints/**/cli_args.py")
    for server in servers:
        for field, hint in list_fields(server.member("FrontendArgs")).items():
            flags |= _declare_field([spell_field(field)], {}, field, hint, _find_edits(server))
    for module in (*servers, source.module("entrypoints/cli/serve.py"), source.module("engine/arg_utils.py")):
        edits = _find_edits(module)
        for call, function in module.calls("add_argument"):
            names, options, origin = list_spellings(map(function.at, call.args)), read_keywords(function.at(call)), None
            for spread in (follow_name(function.at(keyword.value))[0] for keyword in call.keywords if not keyword.arg):
                options |= read_keywords(spread)
                origin = origin or _find_origin(spread)
            flags |= _declare_field(names, options, *origin, edits) if origin else declare_flags(names, options)
    return flags


def _add_opposite(name: str, flag: Flag) -> Flag:
    """Add the aliases that later parsers take: `--disable-x` for `--no-enable-x`, and the reverse."""
    opposites = [
        plain + each.removeprefix(negated)
        for each in (name, *flag.aliases)
        for negated, plain in (("--no-enable-", "--disable-"), ("--no-disable-", "--enable-"))
        if each.startswith(negated)
    ]
    return replace(flag, aliases=(*flag.aliases, *opposites))


def _find_origin(options: Term) -> tuple[str, Term] | None:
    """Return the config field and its annotation behind `**get_kwargs(SomeConfig)["field"]`, however spelled."""
    match options.node:
        case ast.Dict(keys=[None, *_], values=[spread, *_]):
            return _find_origin(follow_name(options.at(spread))[0])
        case ast.Subscript(value=table, slice=ast.Constant(value=str(field))):
            maker = follow_name(options.at(table))[0]
            if isinstance(maker.node, ast.Call) and maker.node.args:
                hint = follow_name(maker.at(maker.node.args[0]))[0].fields().get(field)
                return (field, hint) if hint else None
    return None


def _declare_field(
    names: list[str], options: Keywords, field: str, hint: Term, edits: dict[tuple[str, str], Term]
) -> dict[str, Flag]:
    """Return the flags that vLLM derives from a config field's type, with the corrections that it then makes."""
    types = {get_type_name(option): option for option in list_alternatives(hint)}
    if types.keys() == {"bool", "str", "None"}:
        return declare_flags(names, options, Flag("optional"))
    if "bool" in types:
        return add_negation(declare_flags(names, options, Flag("nothing")))
    flag = Flag(choices=() if "str" in types else _list_literals(hint))
    collection = types.get("tuple") or types.get("list") or types.get("set")
    if collection and "Literal" not in types:
        element = next(iter(list_parameters(collection)), None)
        closed = element and all(get_type_name(option) == "Literal" for option in list_alternatives(element))
        flag = Flag("many", choices=_list_literals(element) if closed else ())
    if flag.choices and "None" in types:
        flag = replace(flag, choices=(*flag.choices, "None"))
    if (edit := edits.get((field, "nargs"))) and isinstance(edit.node, ast.Delete):
        flag = replace(flag, takes="one")
    if edit := edits.get((field, "choices")):
        flag = replace(flag, choices=_edit_choices(flag.choices, edit))
    json = None if "type" in options else _describe_json(hint, edits.get((field, "type")))
    return declare_flags(names, options, replace(flag, json=json if flag.takes == "one" else None))


def _describe_json(hint: Term, parser_edit: Term | None) -> JsonValue | None:
    """Return what a flag's JSON may hold, or None if its parser takes other text too."""
    if parser_edit and "json.loads" not in ast.unparse(parser_edit.node):
        return None
    if (value := describe_type(hint)).types == ("object",):
        return value
    return JsonValue() if parser_edit else None  # nothing holds such a list to its type


def _find_edits(module: Term) -> dict[tuple[str, str], Term]:
    """Return the statements that change `kwargs["field"]["option"]`, by field and option."""
    edits = {}
    for statement in _walk_statements(module):
        match statement.node:
            case ast.Delete([target]) | ast.Assign([target]) | ast.AugAssign(target):
                pass
            case ast.Expr(ast.Call(ast.Attribute(target))):
                pass
            case _:
                continue
        match target:
            case ast.Subscript(ast.Subscript(slice=ast.Constant(str(field))), ast.Constant(str(option))):
                edits[field, option] = statement
    return edits


def _walk_statements(term: Term) -> Iterator[Term]:
    for node in list_statements(term.node):
        yield term.at(node)
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield from _walk_statements(term.at(node).inside())


def _edit_choices(choices: tuple[str, ...], edit: Term) -> tuple[str, ...]:
    match edit.node:
        case ast.Expr(ast.Call(args=[value]) as call) if get_name(call) == "remove":
            removed = list_strings([edit.at(value)])
            return tuple(choice for choice in choices if choice not in removed)
    return ()  # computed at run time


def _list_late_choices(source: Package) -> dict[str, tuple[str, ...]]:
    """Return the choices of the flags that the parser takes as free text, and the engine checks as it starts."""
    kernel = list_fields(source.module("config/kernel.py").member("KernelConfig"))
    cache = list_fields(source.module("config/cache.py").member("CacheConfig"))
    attention = list_members(source.module("v1/attention/backends/registry.py").member("AttentionBackendEnum"))
    tools = list_strings(source.module("tool_parsers/__init__.py").member("_TOOL_PARSERS_TO_REGISTER"))
    reasoning = list_strings(source.module("reasoning/__init__.py").member("_REASONING_PARSERS_TO_REGISTER"))
    if attention and source.search('"auto"', "config/attention.py"):
        attention += ("auto",)
    if reasoning and source.module("engine/arg_utils.py").member("parse_reasoning_parser"):
        reasoning += ("none",)
    return {
        "--attention-backend": attention,
        "--kv-cache-dtype": _list_literals(cache.get("cache_dtype")),
        "--linear-backend": _list_literals(kernel.get("linear_backend")),
        "--moe-backend": _list_literals(kernel.get("moe_backend")),
        "--reasoning-parser": reasoning,
        "--tool-call-parser": tools,
    }


def _list_literals(hint: Term | None) -> tuple[str, ...]:
    if not hint:
        return ()
    return list_strings(option for option in list_alternatives(hint) if get_type_name(option) == "Literal")
