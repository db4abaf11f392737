"""Completes a config override that stretches the context and would, unasked, drop the model's other RoPE settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from sparkserve.core.finding import Finding
from sparkserve.core.plan import Facts
from sparkserve.core.settings import Given

_SECTIONS = ("rope_parameters", "rope_scaling")
_BASE = "rope_theta"
_KEPT = (_BASE, "partial_rotary_factor", "mrope_section", "mrope_interleaved")  # those that are not about scaling


def complete_overrides(facts: Facts, given: Given) -> dict[str, Any] | None:
    """Return the typed override with the RoPE settings that it would lose, or None if it loses none."""
    typed, config = given.settings.config_overrides, facts.checkpoint.config
    if not typed or facts.engine.traits.abilities.merges_rope:
        return None
    # An override of a nested config, such as text_config, is merged into it, and so loses nothing.
    own = {key: value for holder in (config, *map(config.get, _SECTIONS)) for key, value in _list_items(holder)}
    if _BASE in typed:
        own[_BASE] = typed[_BASE]
    whole = {key: _complete_section(value, own) if key in _SECTIONS else value for key, value in typed.items()}
    return whole if whole != typed else None


def check_overrides(facts: Facts, given: Given) -> Iterator[Finding]:
    if whole := complete_overrides(facts, given):
        message = (
            f"{facts.engine.title} replaces all of the model's RoPE settings with the override, which lacks some. "
            "It then takes defaults, and if those are not the model's own, the answers are spoilt."
        )
        fix = f"Copy {_BASE} and the other RoPE settings from the model's config.json into the override."
        yield Finding("warning", "rope-base-lost", message, fix, change={"config_overrides": whole})


def _complete_section(section: Any, own: Mapping[str, Any]) -> Any:
    if not isinstance(section, Mapping):
        return section
    by_layer_type = {key: value for key, value in own.items() if key.endswith("_attention") and _list_items(value)}
    if by_layer_type.keys() & section.keys():
        return by_layer_type | {
            key: _complete_section(each, by_layer_type.get(key, {})) for key, each in section.items()
        }
    return {**{key: own[key] for key in _KEPT if own.get(key) is not None}, **section}


def _list_items(holder: object) -> list[tuple[str, Any]]:
    return list(holder.items()) if isinstance(holder, Mapping) else []
