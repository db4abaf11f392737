"""What a MODEL argument and the options beside it amount to."""

from collections.abc import Mapping
from typing import Any

from sparkserve.resolve.options import Options


def resolve(model: str, values: Mapping[str, Any]) -> tuple[str, Options]:
    return model, Options.parse(values)
