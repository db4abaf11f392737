"""Answers a word that is no command with the one that was probably meant."""

import click

from sparkserve.core.errors import InputError, closest

# By command, the words that people bring for it from docker, ollama, systemctl and package managers.
_OTHER_WORDS = {
    "up": ("run", "start", "load"),
    "down": ("stop", "kill", "unload"),
    "ps": ("status", "stats", "top"),
    "logs": ("log", "tail", "journal"),
    "restart": ("reload",),
    "list": ("ls", "images", "models"),
    "inspect": ("show", "info", "describe"),
    "add": ("create", "cp", "copy", "tag", "init", "config", "set", "edit"),
    "rm": ("remove", "delete", "rmi", "uninstall"),
    "pull": ("download", "fetch", "get"),
    "prune": ("clean", "cleanup", "gc"),
    "chat": ("exec", "attach", "ask"),
    "install": ("add", "pull"),
    "upgrade": ("update",),
    "pin --update": ("update",),
    "engine install": ("install",),
    "engine upgrade": ("upgrade",),
    "emit systemd --install": ("enable",),
    "--help": ("help",),
    "--version": ("version",),
}


class SuggestingGroup(click.Group):
    """A group of commands that answers an unknown one with "Did you mean"."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        word, names = args[0], self.list_commands(ctx)
        if word in names or word.startswith("-") or ctx.resilient_parsing:
            return super().resolve_command(ctx, args)
        known = {*names, *(flag for each in self.get_params(ctx) for flag in each.opts)}
        meanings = {other: to for to, others in _OTHER_WORDS.items() if to.split()[0] in known for other in others}
        meanings |= {name: name for name in names}
        fix = f"See {ctx.command_path} --help."
        if near := closest(word.lower(), meanings):
            fix = f"Did you mean `{ctx.command_path} {meanings[near]}`? {fix}"
        raise InputError(f"No such command {word!r}.", fix, code="usage")
