"""Notices a config override that stretches the context and, unasked, drops the base of the model's RoPE."""

from collections.abc import Iterator, Mapping
from typing import Any

from sparkserve.core.finding import Finding
from sparkserve.core.plan import Facts
from sparkserve.core.settings import Given

_SECTIONS = ("rope_parameters", "rope_scaling")
_BASE = "rope_theta"


def check_overrides(facts: Facts, given: Given) -> Iterator[Finding]:
    typed = given.settings.config_overrides
    if not typed or facts.engine.traits.abilities.merges_rope:
        return
    if (whole := _add_base(typed, facts.checkpoint.config)) != typed:
        message = (
            f"{facts.engine.title} replaces all of the model's RoPE settings with the override, which has no {_BASE}. "
            "It then takes a default, and if that is not the model's own, the answers are spoilt."
        )
        fix = f"Copy {_BASE} from the model's config.json into the override, beside its factor."
        yield Finding("warning", "rope-base-lost", message, fix, change={"config_overrides": whole})


def _add_base(overrides: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    holders = (config, *(config.get(key) for key in _SECTIONS))
    base = next((each[_BASE] for each in holders if isinstance(each, Mapping) and _BASE in each), None)
    whole = dict(overrides)
    for key, value in overrides.items():
        if isinstance(value, Mapping) and key in _SECTIONS and base:
            whole[key] = {_BASE: overrides.get(_BASE, base), **value}
        elif isinstance(value, Mapping) and isinstance(inner := config.get(key), Mapping):  # such as text_config
            whole[key] = _add_base(value, inner)
    return whole
