"""Says what to change when a server passes tool calls or thinking on as text. None of it fails a start."""

import shlex
from collections.abc import Iterator, Mapping

from sparkserve.catalog import profiles
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.core.settings import Settings
from sparkserve.engines import registry
from sparkserve.planning import formats, parsers
from sparkserve.runtime.probe.parsing import Parsing, Reply


def list_findings(parsing: Parsing, plan: Plan | None) -> Iterator[Finding]:
    """List what to change about a server's parsers. `plan` is None for one that sparkserve did not start."""
    replies = parsing.tool_replies
    if parsing.tools == "raw":
        yield _explain_raw_call(replies, plan)
    elif parsing.tools == "refused":
        message = f"The server refuses a request with tools: {next(each.refusal for each in replies if each.refusal)}"
        fix = f"If you need tools, start it with {_name_flag('tool_parser', plan)}."
        yield Finding("warning" if plan else "note", "tools-refused", message, "" if plan else fix)
    if parsing.thinking == "leaks":
        message = f"The model's thinking comes back in the content: {parsing.leak[:120]!r}"
        yield Finding("warning", "thinking-leaks", message, _suggest_parser("reasoning_parser", parsing.leak, plan))


def spell_parsers(plan: Plan, names: Mapping[str, str | None]) -> list[str]:
    """Return the words that give the plan's engine these parsers, which are keyed by setting."""
    chosen = Settings(tool_parser=names.get(parsers.TOOLS), reasoning_parser=names.get(parsers.REASONING))
    return [word for each in plan.facts.engine.spell(chosen, plan.facts.release.table) for word in each.words]


def _explain_raw_call(replies: tuple[Reply, ...], plan: Plan | None) -> Finding:
    raw = next(each for each in replies if each.raw_call)
    quote = repr(raw.raw_call[:160])
    if not raw.content.strip():
        message = f"A tool call comes back as thinking, and is not parsed: {quote}"
        return Finding("warning", "raw-tool-call", message, f"Change {_name_flag('reasoning_parser', plan)}.")
    if any(each.calls for each in replies):
        message = f"A tool call comes back as text when the answer is {'' if raw.streamed else 'not '}streamed: {quote}"
        fix = f"Have clients {'not ' if raw.streamed else ''}stream, or try a newer release of the engine."
        return Finding("warning", "raw-tool-call", message, fix)
    message = f"A tool call comes back as text, and not parsed: {quote}"
    return Finding("warning", "raw-tool-call", message, _suggest_parser("tool_parser", raw.raw_call, plan))


def _suggest_parser(setting: str, text: str, plan: Plan | None) -> str:
    """Suggest a parser for the wire format that the text is in."""
    flag = _name_flag(setting, plan)
    if plan:
        names = parsers.list_readers(plan.facts, setting, text)
    else:
        found = formats.find_formats(profiles.load_rulebook().formats, setting, text)
        names = list(dict.fromkeys(name for each in found for name in each.parsers))
    if not names:
        return f"Set {flag} to the parser that the model's card names."
    if not plan:
        return f"Start the server with {flag} set to whichever of these it has: {', '.join(names[:4])}."
    if (current := getattr(plan.settings, setting)) in names:
        return f"The text is in the format of {current}, so the model may have slipped. Try a request of your own."
    return f"Start it again with: -- {shlex.join(spell_parsers(plan, {setting: names[0]}))}"


def _name_flag(setting: str, plan: Plan | None) -> str:
    return registry.name_flag(setting, plan.facts.engine if plan else None)
