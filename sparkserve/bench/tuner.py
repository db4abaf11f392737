"""Searches for faster settings, one change at a time.

Every trial is stored, and the search asks the store before it starts anything. To resume is to search again.
"""

import contextlib
import statistics
import time
from collections import namedtuple
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from sparkserve import disk
from sparkserve.bench import candidates, fidelity, noise
from sparkserve.bench.candidates import Aim, Changes
from sparkserve.bench.sweep import Sweep
from sparkserve.bench.trials import Budget, BudgetSpent
from sparkserve.core.planned import PlannedModel
from sparkserve.resolve import past_tunings
from sparkserve.store import tunings
from sparkserve.store.tunings import Trial, Tuning, Winner

_MOST_CUTS = 2  # a trial that took the tuner down with it this often may be what froze the machine
_DRIFTING = ("context", "memory_fraction", "kv_cache_bytes", "kv_cache_tokens")  # they follow the free memory
# Stored trials are found by a digest of this tuple's repr, so its name and its fields must stay as they are.
_StoredSweep = namedtuple("Workload", "prompt_tokens output_tokens depth streams repeats warmup corpus")  # type: ignore[name-match]


@dataclass(frozen=True)
class SearchOutcome:
    trials: tuple[Trial, ...]
    winner: Winner | None  # the one now in force
    finished: bool
    unconfirmed: Changes | None = None  # it leads, and the budget ended before its second start


@dataclass
class Tuner:
    baseline: PlannedModel
    aim: Aim
    sweep: Sweep
    budget: Budget
    measure: Callable[[Trial], Trial]  # starts a server, and fills in how it did
    _leader: Changes = field(default_factory=dict)
    _used: list[Trial] = field(default_factory=list)
    _has_measured: bool = False

    def run(self) -> SearchOutcome:
        """Try the candidates, confirm the best, and store the winner."""
        explored, settled, winner = False, False, None
        with contextlib.suppress(BudgetSpent):
            explored = self._explore()
            settled, winner = self._confirm(self._leader) if self._leader else (True, None)
        # Half a search is no reason to give up an earlier winner.
        if winner or (explored and settled):
            self._write(replace(self._read(), winner=winner))
        unconfirmed = None if settled else self._leader or None
        return SearchOutcome(tuple(self._used), self._read().winner, explored and settled, unconfirmed)

    def _explore(self) -> bool:
        """Try the candidates one change at a time, and return True if the budget allowed all of them."""
        leader, tried = self._run_trial({}), list[tuple[str, Any]]()
        steps = candidates.list_next_steps(self.baseline, {}, self.aim, leader.kernels)
        while step := next(steps, None):
            change, changes = step
            if change in tried:
                continue
            tried.append(change)
            to_confirm = self._count_missing(({}, 2), (leader.changes, 2)) if leader.changes else 0
            # When time is short, confirming the leader comes before trying one more candidate.
            has_time = self._fits_budget(1 + to_confirm) if to_confirm else self._may_start()
            if self._count_missing((changes, 1)) and not has_time:
                return False
            trial = self._run_trial(changes)
            if trial.outcome == "measured" and noise.beats(trial.rates, leader.rates):
                leader, self._leader = trial, changes
                steps = candidates.list_next_steps(self.baseline, changes, self.aim, leader.kernels)
        return True

    def _confirm(self, changes: Changes) -> tuple[bool, Winner | None]:
        """Start the leader and the baseline afresh, and return whether that finished, and the winner if any.

        The best of many is often just the luckiest, so only this second start counts.
        """
        pair: list[Trial] = []
        for each in ({}, changes):
            if self._count_missing((each, 2)) and not self._may_start():
                return False, None
            pair.append(self._run_trial(each, start=2))
        old, new = pair
        if new.outcome != "measured" or not noise.beats(new.rates, old.rates):
            return True, None
        gain, margin = noise.measure_gain(new.rates, old.rates)
        circumstances = past_tunings.describe_setup(self.baseline.plan, self.baseline.options)
        load = str(self.sweep.cells[0])
        return True, Winner(changes, self.aim.goal, load, gain, margin, circumstances, new.fidelity)

    def _run_trial(self, changes: Changes, start: int = 1) -> Trial:
        """Return the stored trial for these changes, or else run and store it."""
        trial = self._find_stored(changes, start)
        if not trial:
            before, began = self._read(), time.monotonic()
            trial = Trial(self._setup, changes, start)
            try:
                self._write(replace(before, trials=(*before.trials, trial)))  # stays if we are killed
                trial = replace(self.measure(trial), seconds=round(time.monotonic() - began, 1))
                if changes and trial.check == "doubtful" and self._used[0].check == "passed":
                    trial = replace(
                        trial, outcome="wrong", detail="Its answers were doubtful; the baseline's were not."
                    )
                if trial.readings and self._used:  # only the first baseline's are kept
                    found = fidelity.compare_readings(trial.readings, self._used[0].readings)
                    trial = replace(trial, readings=(), fidelity=found)
                before = replace(before, trials=(*before.trials, trial))
            finally:
                self._write(before)
            self._has_measured = True
        self._used.append(trial)
        return trial

    def _find_stored(self, changes: Changes, start: int) -> Trial | None:
        wanted = (self._setup, changes, start)
        same = [each for each in self._read().trials if (each.setup, each.changes, each.start) == wanted]
        if same and same[-1].outcome != "cut":
            return same[-1]
        if changes and len(same) >= _MOST_CUTS:
            return replace(same[-1], detail="The tuner or the machine died during this trial, twice.")
        return None

    def _read(self) -> Tuning:
        return tunings.read(self.baseline.plan.facts, self.baseline.options.workload)

    def _write(self, tuning: Tuning) -> None:
        tunings.write(self.baseline.plan.facts, tuning, self.baseline.options.workload)

    def _count_missing(self, *wanted: tuple[Changes, int]) -> int:
        return sum(not self._find_stored(*each) for each in wanted)

    def _may_start(self) -> bool:
        """Return True if there is time for another trial, or this run has measured none.

        The stored trials may have been slow only because they compiled.
        """
        return not self._has_measured or self._fits_budget(1)

    def _fits_budget(self, trials: int) -> bool:
        usual = statistics.median(each.seconds for each in self._used if each.outcome == "measured")
        return trials * usual <= self.budget.seconds_left

    @property
    def _setup(self) -> str:
        """Return a digest of all that must be equal for trials to be compared.

        Renaming a field here orphans stored trials.
        """
        chosen = self.baseline.plan.settings.chosen()
        settings = {name: value for name, value in chosen.items() if name not in _DRIFTING}
        options, sweep = self.baseline.options, self.sweep
        sizes = _StoredSweep(*astuple(sweep)[: len(_StoredSweep._fields)])
        key: list[object] = [sizes, settings, options.context, options.args, sorted(options.env.items())]
        if sweep.workload or self.aim.lossy:
            key += [sweep.workload, sweep.turns, self.aim.lossy]
        return disk.digest_key(tuple(key))[:12]
