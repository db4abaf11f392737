"""Checked access to a model's config.json."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from sparkserve.core.errors import InputError

_NESTED = ("thinker_config", "text_config", "llm_config", "language_config", "transformer_layer_config")
_INLINED = ("attn_config", "ffn_config")
MOST_LAYERS = 1_000
_LARGEST = 2**31


def get_section(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the JSON object under a key, or an empty one if the key holds anything else."""
    value = document.get(key)
    return value if isinstance(value, dict) else {}


def find_mtp_config(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the section that describes a checkpoint's own draft, where it has one."""
    return get_section(document, "mtp_config") or get_section(get_section(document, "text_config"), "mtp_config")


class ModelConfig:
    """The language model's part of a config, over the defaults that transformers has for its type."""

    def __init__(
        self,
        label: str,
        document: Mapping[str, Any],
        defaults: Mapping[str, Mapping[str, Any]],
        file: str = "config.json",
    ) -> None:
        self.label = label
        self.file = file
        self.document = document
        text = document
        for key in _NESTED:
            text = get_section(text, key) or text
        self.model_type = str(document.get("model_type", ""))
        self.text_type = text_type = str(text.get("model_type", self.model_type))
        self.defaults = defaults.get(text_type, defaults.get(f"{text_type}_text", {}))
        self._values = {**self.defaults, **text}
        for key in _INLINED:
            self._values = get_section(text, key) | self._values
        self._own = text
        self._asked: set[str] = set()
        self._overrides: Mapping[str, Any] = {}

    def get(self, key: str) -> Any:
        """Return a key's value, and record that the key was read."""
        self._asked.add(key)
        return self._overrides.get(key, self._values.get(key))

    def override(self, values: Mapping[str, Any]) -> Self:
        """Return a view of this config with some values changed. A key that is read there counts as read here."""
        view = copy.copy(self)
        view._overrides = {**self._overrides, **values}
        return view

    def list_unread(self) -> dict[str, Any]:
        """Return the keys that the publisher set and nothing has read, with their values."""
        return {key: value for key, value in self._own.items() if value and key not in self._asked}

    def list_counts(self, key: str) -> list[int]:
        """Return the counts that a key lists, such as one for each layer, or [] if it holds no list."""
        value = self.get(key)
        if not isinstance(value, list) or not value:
            return []
        if len(value) > MOST_LAYERS:
            raise self.explain_fault(f"gives {key} with {len(value):,} entries, more than a model has layers")
        numbers = [int(each) if isinstance(each, bool) else each for each in value]
        self.check_count(key, numbers, least=0)
        return [int(number) for number in numbers]

    def find_section(self, *keys: str) -> dict[str, Any]:
        """Return the first JSON object under one of these keys that is not empty, or else {}."""
        return next((value for value in map(self.get, keys) if value and isinstance(value, dict)), {})

    def find_count(self, *keys: str, least: int = 0) -> int | None:
        """Return the count under the first of these keys that is present, or None. Of a list, the largest."""
        present = [key for key in keys if self.get(key) is not None]
        return self.check_count(present[0], self.get(present[0]), least) if present else None

    def require_count(self, *keys: str) -> int:
        value = self.find_count(*keys, least=1)
        if value is None:
            raise self.explain_fault(f"has no {keys[0]}")
        return value

    def check_count(self, key: str, value: Any, least: int = 1) -> int:
        """Return a value as a whole number, or a list's largest. Raise InputError if it is not a usable count."""
        numbers = value if isinstance(value, list) and value else [value]
        if not all(type(n) in (int, float) and 0 <= n < _LARGEST and n == int(n) for n in numbers):
            raise self.explain_fault(f"gives {key} as {str(value)[:40]}, which is not a usable count")
        if max(numbers) < least:
            raise self.explain_fault(f"gives {key} as {max(numbers)}, and it must be at least {least}")
        return int(max(numbers))

    def explain_fault(self, fault: str) -> InputError:
        """Return the error for a config that has this fault."""
        fix = f"Restore {self.file} from the model's publisher, or check that this is a language model."
        return InputError(f"{self.file} of {self.label} {fault}.", fix, code="bad-config")
