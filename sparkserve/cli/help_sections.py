"""Divides a long list of options in --help into sections."""

import click

from sparkserve.core.options import DECLARATIONS, Group
from sparkserve.store.config_schema import OWN_KEYS

_MOST_IN_ONE_LIST = 12
_OWN = "Options"
_LOAD = "The load to measure"
_LOAD_OPTIONS = ("prompt_tokens", "output_tokens", "depth", "streams", "turns", "repeats", "warmup", "corpus")
_OTHER = "Another program or server"
_TITLES: dict[Group, str] = {  # by the group of an option's declaration
    "planner": "How the model runs",
    "server": "The server",
    "guard": "The server",
    "swapping": "Sharing the machine",
    "engine": "The engine",
    "env": "The engine",
    "machine": "The machine",
    "spread": "The machine",
    "hosts": "The machine",
}


class SectionedCommand(click.Command):
    """A command whose help lists its own options first, and the shared ones by subject."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        rows = [(each.name, record) for each in options if (record := each.get_help_record(ctx))]
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in (_OWN, _LOAD, *_TITLES.values(), _OTHER)}
        width = max(len(flags) for _, (flags, _) in rows)
        for name, (flags, text) in rows:
            sections[_choose_title(self.name, name) if len(rows) > _MOST_IN_ONE_LIST else _OWN].append(
                (flags.ljust(width), text)
            )
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def _choose_title(command: str | None, name: str | None) -> str:
    if name and name in DECLARATIONS:
        return _TITLES.get(DECLARATIONS[name].group, _OWN)
    if command == "add" and any(name in keys for keys in OWN_KEYS.values()):
        return _OTHER
    return _LOAD if name in _LOAD_OPTIONS else _OWN
