"""Reads an engine's own YAML file, whose keys are its flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkserve import disk
from sparkserve.catalog import yaml_text
from sparkserve.core.errors import InputError


def read_words(path: Path) -> list[str]:
    """Return the command-line words that an engine's YAML config file stands for."""
    return parse_words(disk.read_text(path), path)


def parse_words(text: str, name: object) -> list[str]:
    """Return the command-line words that the text of an engine's YAML config stands for."""
    document = next(iter(yaml_text.load_all(text, name)), None) or {}
    if not isinstance(document, dict):
        raise InputError(f"{name} is not a YAML mapping of flags to values.", "Correct the file.")
    return list_words(document)


def list_words(document: Mapping[str, Any]) -> list[str]:
    """Turn a mapping of flags to values into command-line words, the model first.

    A key that is false is left out, as the engines do.
    """
    words = []
    for key, value in sorted(document.items(), key=lambda item: item[0] != "model"):
        switch = yaml_text.read_switch(value)
        if value is not None and switch is not False:
            words += [f"--{key.replace('_', '-')}", *([] if switch else yaml_text.list_values(value))]
    return words
