"""The engines that sparkserve knows, built in or plugged in."""

from typing import Any

from sparkserve.catalog import plugins
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError, suggest
from sparkserve.core.settings import SETTING_NAMES
from sparkserve.core.table import Table
from sparkserve.core.traits import Traits

_PREFERRED = ("vllm", "sglang")


def load_engines() -> dict[str, Engine]:
    """Load every engine by its name, the preferred ones first."""
    names = sorted(plugins.list_names("engines"), key=lambda name: (*_PREFERRED, name).index(name))
    return {name: engine for name in names if (engine := plugins.load("engines", name, _instantiate_engine))}


def find_engine(name: str) -> Engine:
    known = load_engines()
    if name.lower() not in known:
        raise InputError(f"{name} is not an engine that sparkserve knows.", suggest(name, known))
    return known[name.lower()]


def list_rivals(engine: Engine) -> list[str]:
    """List the names of the engines that load the same checkpoints as this one, itself included."""
    return [name for name, each in load_engines().items() if each.weight_format == engine.weight_format]


def list_production_engines() -> list[Engine]:
    return [engine for engine in load_engines().values() if engine.traits.abilities.production]


def list_torch_engines() -> list[Engine]:
    """List the production engines that share their known failures, and whose flags are named side by side."""
    return [engine for engine in list_production_engines() if not engine.log_signs]


def list_traits() -> list[Traits]:
    """List every engine's traits, for a log, a server or a process whose engine is not known."""
    return [engine.traits for engine in load_engines().values()]


def name_flag(setting: str, engine: Engine | None = None) -> str:
    """Name a setting's flag, for a message. With no engine given, name each engine's where they differ."""

    def list_flags(engines: list[Engine]) -> list[tuple[str, str]]:
        flags = ((each.title, each.flag_for(setting, Table(each.name, ""))) for each in engines)
        return [(title, flag) for title, flag in flags if flag and setting in SETTING_NAMES]

    own = [engine] if engine and engine.traits.abilities.production else []
    (_, first), *rest = list_flags(own) or list_flags(list_torch_engines()) or [("", setting)]
    return first + "".join(f" ({title}: {flag})" for title, flag in rest if flag != first)


def _instantiate_engine(engine_class: Any) -> Engine:
    if not isinstance(engine := engine_class(), Engine):
        raise TypeError("an engine must subclass sparkserve.engines.dialect.Dialect or sparkserve.core.engine.Engine")
    if not hasattr(engine, "name"):
        raise TypeError("it has no name")
    return engine
