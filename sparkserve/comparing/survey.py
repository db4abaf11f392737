"""Plans several models, each as if it ran alone, so that they can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool

from sparkserve.core.errors import InputError, SparkserveError, explain_os_error
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.plan import VERDICTS, Verdict
from sparkserve.core.planned import PlannedModel
from sparkserve.resolve import lineup
from sparkserve.resolve.snapshots.pinned import Resolved

_AT_ONCE = 4  # a model that is not cached spends its time waiting for the Hub


@dataclass(frozen=True)
class SurveyRow:
    name: str  # as it was typed or found
    outcome: PlannedModel | SparkserveError
    downloads: int | None = None  # in the last month, of a build on the Hub

    @property
    def verdict(self) -> Verdict:
        return "no" if isinstance(self.outcome, SparkserveError) else self.outcome.plan.verdict

    @property
    def findings(self) -> tuple[Finding, ...]:
        found = self.outcome.plan.findings if isinstance(self.outcome, PlannedModel) else (self.outcome.finding(),)
        return tuple(
            each if each.message.startswith(self.name) else replace(each, message=f"{self.name}: {each.message}")
            for each in found
        )


def survey_models(names: Sequence[str], overrides: Options) -> list[SurveyRow]:
    """Plan each named model, or each of sparkserve.toml. One that cannot be planned does not stop the others."""
    names = list(dict.fromkeys(lineup.list_names(names, overrides)))
    with ThreadPool(_AT_ONCE) as pool:  # unlike an executor, it does not make Ctrl-C wait for its threads
        rows = pool.map(lambda name: _plan_row(name, overrides), names, chunksize=1)
    faults = [row.outcome for row in rows if isinstance(row.outcome, SparkserveError)]
    if len(faults) == len(rows) and len({fault.message for fault in faults}) == 1:  # such as an unknown --hardware
        raise faults[0]
    return rows


def judge_rows(rows: Sequence[SurveyRow]) -> Verdict:
    return max((row.verdict for row in rows), key=VERDICTS.index)


def _plan_row(name: str, overrides: Options) -> SurveyRow:
    try:
        return SurveyRow(name, _plan_from_cache_first(name, overrides))
    except SparkserveError as error:
        return SurveyRow(name, error)
    except OSError as error:
        return SurveyRow(name, explain_os_error(error))


def _plan_from_cache_first(name: str, overrides: Options) -> PlannedModel:
    """Plan a model offline if it is cached. Its row then goes without any draft that is not cached."""
    try:
        cached = lineup.plan_models([name], replace(overrides, offline=True))[0]
        snapshot = cached.plan.facts.checkpoint.snapshot
        if not (isinstance(snapshot, Resolved) and snapshot.is_stand_in):
            return cached
    except InputError as error:
        if error.code != "not-cached":
            raise
    return lineup.plan_models([name], overrides)[0]
