"""Settings that a typed command gives, but whose values only running its file would show."""

import re
from dataclasses import dataclass, replace

from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.core.settings import SETTING_NAMES

# These findings say that the engine takes too much, which only its share of the memory decides.
_TOO_MUCH = ("host-memory", "fraction-too-high", "out-of-memory")
_TOO_LITTLE = ("kv-too-small", "state-too-small", "loading-peak")
_NOT_MEMORY = frozenset({"tool_parser", "reasoning_parser", "sampling", "chat_template", "trust_remote_code"})


@dataclass(frozen=True)
class Unknown:
    settings: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()  # their flags, and the variables whose values are not known
    has_more: bool = False  # some words were not read, so any setting that seems absent may be given

    def soften(self, plan: Plan) -> Plan:
        """Return the plan with each error that an unknown value might cure as a warning."""
        absent = frozenset(SETTING_NAMES) - plan.given.settings.chosen().keys() if self.has_more else frozenset()
        findings = []
        for finding in plan.findings:
            is_given = _rests_on(finding, self.settings) or self._is_named_in(finding)
            if finding.level == "error" and (is_given or _rests_on(finding, absent)):
                message = f"{finding.message} A value that is not known here may prevent this."
                finding = replace(finding, level="warning", message=message, tight=True)
                # The correction must not undo a value that may well be right.
                finding = replace(finding, change={}, env={}) if is_given else finding
            findings.append(finding)
        return replace(plan, findings=tuple(findings))

    def _is_named_in(self, finding: Finding) -> bool:
        """Return True if the finding asks for one of the flags or variables. Advice on memory names many."""
        asked = re.findall(r"--[\w-]+|\w+(?==)", f"{finding.message} {finding.fix}")
        return finding.code not in (*_TOO_MUCH, *_TOO_LITTLE) and not self.names.isdisjoint(asked)


def _rests_on(finding: Finding, settings: frozenset[str]) -> bool:
    if finding.code in _TOO_MUCH:
        return "memory_fraction" in settings
    if finding.code in _TOO_LITTLE:
        return bool(settings - _NOT_MEMORY)
    return not settings.isdisjoint(finding.change)
