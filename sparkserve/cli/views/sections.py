"""Joins the results of a command that works on several models, where one that fails does not hide the others."""

from collections.abc import Mapping
from typing import TypeVar

from msgspec import Struct

from sparkserve.cli.output import Result
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import sort_findings

T = TypeVar("T")
_NOTHING = Result(None)


class _Model(Struct):
    name: str
    report: object
    embeds = ("report",)


class ModelsReport(Struct):
    models: list[_Model]
    overall: object
    embeds = ("overall",)


def describe_error(name: str, error: SparkserveError, data: T) -> Result[T]:
    return Result(data, (), [error.finding(f"{name}: ")], error.exit_code)


def join_results(models: Mapping[str, Result[object]], overall: Result[object] = _NOTHING) -> Result[ModelsReport]:
    """Join the results of the models, by name, and `overall`, which is about no one model."""
    results = [*models.values(), overall]
    return Result(
        ModelsReport([_Model(name, result.data) for name, result in models.items()], overall.data),
        [line for result in results for line in result.lines],
        sort_findings(finding for result in results for finding in result.findings),
        min((result.exit_code for result in results if result.exit_code), default=0),
    )
