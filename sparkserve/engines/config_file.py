"""Reads an engine's own YAML file, whose keys are its flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkserve import disk
from sparkserve.catalog import yaml_text
from sparkserve.core.errors import InputError


def read_words(path: Path) -> list[str]:
    return parse_words(disk.read_text(path), path)


def parse_words(text: str, name: object) -> list[str]:
    document = next(iter(yaml_text.load_all(text, name)), None) or {}
    if not isinstance(document, dict):
        raise InputError(f"{name} is not a YAML mapping of flags to values.", "Correct the file.")
    return list_words(document)


def list_words(document: Mapping[str, Any]) -> list[str]:
    """The model comes first. The engines leave out a key that is false."""
    words = []
    for key, value in sorted(document.items(), key=lambda item: item[0] != "model"):
        switch = yaml_text.read_switch(value)
        if value is not None and switch is not False:
            words += [f"--{key.replace('_', '-')}", *([] if switch else yaml_text.list_values(value))]
    return words
