"""Chooses the parsers for tool calls and thoughts by what the checkpoint's own chat template writes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from msgspec import Struct

from sparkserve.core.chat import WireFormat
from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Decision, Facts
from sparkserve.core.settings import Settings
from sparkserve.planning import formats, rules

TOOLS, REASONING = "tool_parser", "reasoning_parser"
_TEMPLATE = "the checkpoint's chat template"
_DETECTED = "auto"  # where a release has this value, the engine looks at the template itself
_THINKING_NAMES = ("think", "reason")


class _Options(Struct, frozen=True):
    """The parsers that would do, the best first."""

    names: Sequence[str] = ()
    why: str = ""
    source: str = _TEMPLATE
    wire_format: WireFormat | None = None


def choose_parsers(facts: Facts) -> Iterator[Decision]:
    if not _takes_parsers(facts):
        return
    checkpoint = facts.checkpoint
    is_readable = bool(checkpoint.chat_template) and not checkpoint.chat.fault
    tools = _read_tool_options(facts) if is_readable else _guess_tool_options(facts)
    tool = _decide_parser(facts, TOOLS, tools)
    partners = _list_partners(tools.wire_format, tool.value if tool else "")
    thoughts = _read_reasoning_options(facts, partners) if is_readable else _guess_reasoning_options(facts, partners)
    yield from filter(None, (tool, _decide_parser(facts, REASONING, thoughts)))


def check_parsers(facts: Facts, settings: Settings) -> Iterator[Finding]:
    """Say where the template could not be read, or shows something that no parser of this release is known to read."""
    chat, name = facts.checkpoint.chat, facts.checkpoint.name
    if not _takes_parsers(facts) or settings.chat_template:
        return
    tool_flag, reasoning_flag, template_flag = (
        facts.engine.flag_for(setting, facts.release.table) for setting in (TOOLS, REASONING, "chat_template")
    )
    if chat.fault:
        message = f"The chat template of {name} cannot be rendered: {chat.fault}. Chat requests may fail or hang."
        fix = f"Restore the publisher's template, or give another after --, with {template_flag or 'the engine flag'}."
        yield Finding("warning", "bad-template", message, fix)
    if (chat.offer or chat.call) and settings.tool_parser in (None, _DETECTED):
        options = _read_tool_options(facts)
        if not _find_accepted(facts, TOOLS, options.names):
            yield _explain_no_parser(facts, "tool calls", options, tool_flag)
    if settings.reasoning_parser in (None, _DETECTED) and (options := _read_reasoning_options(facts, ())).why:
        chosen = {decision.setting: decision.value for decision in choose_parsers(facts)}
        if chosen.get(REASONING) in (None, _DETECTED):
            yield _explain_no_parser(facts, "thoughts", options, reasoning_flag)


def list_readers(facts: Facts, setting: str, text: str) -> list[str]:
    """Return the release's parsers for the format that a model's own words are in, the best first."""
    checkpoint, names = facts.checkpoint, list[str]()
    for found in formats.find_formats(facts.rulebook.formats, setting, text):
        usual = [*found.switches.get(checkpoint.chat.switch, ()), *found.parsers]
        names += _drop_unstartable([*_rank_by_family(found.variants, checkpoint), *usual], found, checkpoint)
    return [name for name in dict.fromkeys(names) if rules.accepts(facts, setting, name)]


def _explain_no_parser(facts: Facts, what: str, options: _Options, flag: str | None) -> Finding:
    if known := options.wire_format:
        fault = f"in the {known.name} format, for which {facts.engine_label} has no parser that it can use"
    else:
        fault = "in a format that sparkserve does not know"
    message = f"{facts.checkpoint.name} writes {what} {fault}, so they may reach clients as plain text."
    return Finding(
        "warning",
        "no-parser",
        message,
        f"If the model's card names a parser, add: -- {flag} NAME",
        subject=facts.checkpoint.name,
    )


def _takes_parsers(facts: Facts) -> bool:
    return facts.checkpoint.task == "generate" and facts.engine.flag_for(TOOLS, facts.release.table) is not None


def _decide_parser(facts: Facts, setting: str, options: _Options) -> Decision | None:
    if name := _find_accepted(facts, setting, options.names):
        return Decision(setting, name, options.why, options.source)
    if options.why and _DETECTED in _list_choices(facts, setting):
        return Decision(setting, _DETECTED, f"No known parser fits, so {facts.engine.title} looks for one.", _TEMPLATE)
    return None


def _read_tool_options(facts: Facts) -> _Options:
    checkpoint, known = facts.checkpoint, _list_formats(facts, TOOLS)
    chat = checkpoint.chat
    if not (chat.call or chat.offer):
        return _Options()
    found = formats.match_call(known, chat.call, checkpoint.chat_template or "")
    if not (found := found or formats.match_offer(known, chat.offer)):
        return _name_new_parsers(facts, TOOLS)
    usual = [name for each in found for name in each.parsers]
    variants = [name for each in found for name in each.variants]
    preferred = [name for name in rules.list_preferred(facts, TOOLS) if name in usual + variants]
    names = [*preferred, *_rank_by_family(variants, checkpoint), *usual]
    why = f"Its template writes tool calls in the {found[0].name} format."
    return _Options(_drop_unstartable(names, found[0], checkpoint), why, wire_format=found[0])


def _read_reasoning_options(facts: Facts, partners: Sequence[str]) -> _Options:
    checkpoint = facts.checkpoint
    chat, known = checkpoint.chat, _list_formats(facts, REASONING)
    shown = (each for each in known if _shows_thinking(checkpoint, each, bool(partners)))
    if not (found := min(shown, key=lambda each: bool(each.end), default=None)):  # a mark of its own says more
        is_new = chat.thought and not any(each.mark in chat.thought for each in known)
        return _name_new_parsers(facts, REASONING) if is_new else _Options()
    usual = [*found.switches.get(chat.switch, ()), *found.parsers]
    preferred = [name for name in rules.list_preferred(facts, REASONING) if name in (*usual, *found.variants)]
    names = [*partners, *preferred, *_rank_by_family(found.variants, checkpoint), *usual]
    why = f"Its template has thoughts after {found.mark}."
    return _Options(_drop_unstartable(names, found, checkpoint), why, wire_format=found)


def _drop_unstartable(names: Sequence[str], wire_format: WireFormat, checkpoint: Checkpoint) -> Sequence[str]:
    """Drop the parsers that stop the engine at its start because the format's marks are not single tokens."""
    tokens, marks = checkpoint.chat.tokens, (wire_format.mark, wire_format.end or wire_format.mark)
    if tokens is None or any(token.startswith(marks) for token in tokens):
        return names
    return [name for name in names if name not in wire_format.needs_token]


def _shows_thinking(checkpoint: Checkpoint, wire_format: WireFormat, has_partner: bool) -> bool:
    chat, mark, end = checkpoint.chat, wire_format.mark, wire_format.end
    text = f"{checkpoint.chat_template} {chat.thought} {chat.opening}"
    if not end:
        return mark in text
    is_opened = chat.opening.rfind(mark) > chat.opening.rfind(end)
    is_switched = bool(chat.switch) and end in chat.opening_off and end not in chat.opening
    is_closed = end in chat.opening
    is_expected = has_partner or any(word in checkpoint.name.lower() for word in _THINKING_NAMES)
    return is_opened or is_switched or (end in text and not is_closed and is_expected)


def _list_partners(tool_format: WireFormat | None, tool_parser: str) -> list[str]:
    """List the reasoning parsers that go with a tool parser."""
    if not tool_format:
        return []
    is_variant = tool_parser not in ("", _DETECTED, *tool_format.parsers)
    return [*([tool_parser] if is_variant else []), *tool_format.reasoning]


def _guess_tool_options(facts: Facts) -> _Options:
    """Guess the tool parsers where there is no template: by the family's rule, or by the model's type."""
    checkpoint = facts.checkpoint
    # A tokenizer with no template is a base model's, unless the engine has the template built in.
    is_base = checkpoint.chat_template == ""
    if not is_base and (preferred := rules.list_preferred(facts, TOOLS)):
        return _Options(preferred, "The family's format, with no template to read.", "profiles/families")
    for name in _list_namesakes(facts, TOOLS):
        found = next((each for each in _list_formats(facts, TOOLS) if name in each.parsers + each.variants), None)
        if not is_base or not found or found.built_in:
            return _Options([name], "It is named after the model's type.", facts.engine_label, found)
    return _Options()


def _guess_reasoning_options(facts: Facts, partners: Sequence[str]) -> _Options:
    preferred = rules.list_preferred(facts, REASONING) if facts.checkpoint.chat_template != "" else []
    if name := _find_accepted(facts, REASONING, [*preferred, *partners]):
        return _Options([name], "The family's format, with no template to read.", "profiles/families")
    options = _name_new_parsers(facts, REASONING)
    return options if options.names else _Options()


def _name_new_parsers(facts: Facts, setting: str) -> _Options:
    """Find parsers that are newer than our formats by their names, which may follow the model's type."""
    known = _list_formats(facts, setting)
    listed = {name for each in known for name in each.parsers + each.variants}
    listed |= {name for each in facts.rulebook.formats for name in each.reasoning if setting == REASONING}
    names = [name for name in _list_namesakes(facts, setting) if name not in listed]
    return _Options(names, "It is named after the model's type.", facts.engine_label)


def _list_namesakes(facts: Facts, setting: str) -> list[str]:
    """List the release's parsers whose names begin the model's type, the longest first."""
    types = [_simplify_name(name) for name in facts.checkpoint.families]
    names = [name for name in _list_choices(facts, setting) if any(t.startswith(_simplify_name(name)) for t in types)]
    return sorted(names, key=len, reverse=True)


def _rank_by_family(variants: Iterable[str], checkpoint: Checkpoint) -> list[str]:
    """List the variants whose first word begins the model's type, the most alike first: step3p5 for step3p7."""
    types = [_simplify_name(name) for name in checkpoint.families]

    def measure_likeness(name: str) -> int:
        word = "".join(takewhile(str.isalpha, name))
        related = (zip(each, _simplify_name(name), strict=False) for each in types if each.startswith(word))
        return max((len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) for pairs in related), default=0)

    return sorted(filter(measure_likeness, variants), key=measure_likeness, reverse=True)


def _simplify_name(name: str) -> str:
    return re.sub("[-_.]", "", name.lower())


def _list_formats(facts: Facts, setting: str) -> list[WireFormat]:
    return [each for each in facts.rulebook.formats if each.setting == setting]


def _list_choices(facts: Facts, setting: str) -> tuple[str, ...]:
    table = facts.release.table
    flag = table.flags.get(facts.engine.flag_for(setting, table) or "")
    return flag.choices if flag else ()


def _find_accepted(facts: Facts, setting: str, names: Iterable[str]) -> str | None:
    return next((name for name in names if rules.accepts(facts, setting, name)), None)
