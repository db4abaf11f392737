"""From the MODEL arguments of one command to a plan for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.options import Options
from sparkserve.core.plan import Verdict, find_worst_verdict
from sparkserve.core.planned import DEFAULT_INPUTS, PlanInputs, PlannedModel
from sparkserve.engines.installed import images
from sparkserve.hardware import named
from sparkserve.planning import fit
from sparkserve.resolve import engines, entries, machines, plans
from sparkserve.resolve.snapshots import pinned
from sparkserve.store import config

_UNSHARED = ("name", "aliases", "lora")


class DoesNotFit(SparkserveError):
    """The error for a verdict of no. It holds the plans, so that a caller can show why."""

    exit_code = 3

    def __init__(self, models: Sequence[PlannedModel]) -> None:
        fault = gather_findings(models)[0]
        super().__init__(fault.message, fault.fix, code=fault.code)
        self.models = tuple(models)


@dataclass(frozen=True)
class Lineup:
    models: list[PlannedModel]
    faults: Mapping[str, SparkserveError] = field(default_factory=dict)  # by the name of an entry that has no plan
    misfits: Sequence[PlannedModel] = ()  # those among the faults that have a plan, whose verdict is no

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(error.finding(f"{name} is left out: ") for name, error in self.faults.items())

    @property
    def exit_code(self) -> int:
        return max((error.exit_code for error in self.faults.values()), default=0)


def plan_models(
    names: Sequence[str], overrides: Options, inputs: PlanInputs = DEFAULT_INPUTS, *, contained: bool = False
) -> list[PlannedModel]:
    """Plan each model as if it ran alone. No names means those of sparkserve.toml.

    With `contained`, one that names no image gets the image of the hardware profile.
    """
    models = [_plan_entry(name, overrides, inputs, contained) for name in list_names(names, overrides)]
    _require_own_names(models)
    return models


def plan_entries(
    names: Sequence[str], overrides: Options, inputs: PlanInputs = DEFAULT_INPUTS, *, contained: bool = False
) -> Lineup:
    """Plan as `plan_models` does, except that with no names a faulty entry does not stop the others.

    One with `hosts` is then passed over, since it can only be planned alone.
    """
    if names:
        return Lineup(plan_models(names, overrides, inputs, contained=contained))
    models, faults, every = [], {}, list_names(names, overrides)
    tables = config.load(overrides.project).models
    for name in [name for name in every if not tables[name].get("hosts")] or every:
        try:
            models.append(_plan_entry(name, overrides, inputs, contained))
        except SparkserveError as error:
            faults[name] = error
    if not models:
        raise next(iter(faults.values()))
    _require_own_names(models)
    return Lineup(models, faults)


def leave_out_misfits(planned: Lineup) -> Lineup:
    """Move the entries whose verdict is no among the faults, unless none would be left."""
    kept = [model for model in planned.models if model.plan.verdict != "no"]
    misfits = [model for model in planned.models if model.plan.verdict == "no"]
    faults = {**planned.faults, **{model.name: DoesNotFit([model]) for model in misfits}}
    return Lineup(kept, faults, misfits) if kept else planned


def list_names(names: Sequence[str], overrides: Options) -> Sequence[str]:
    names = entries.choose_names(names, overrides.project)
    if single := next((key for key in _UNSHARED if key in overrides.given and len(names) > 1), None):
        fix = f"Give each model its own {single} in sparkserve.toml."
        raise InputError(f"Several models cannot share one {single.removesuffix('es')}.", fix)
    return names


def _require_own_names(models: Sequence[PlannedModel]) -> None:
    owners: dict[str, PlannedModel] = {}
    for model in models:
        for word in dict.fromkeys((model.name, *model.options.aliases)):
            if (first := owners.setdefault(word, model)) is not model:
                who = "Two of the models" if first.name == model.name else f"{first.name} and {model.name} both"
                fix = entries.advise_on_clash(word, model.options.project)
                raise InputError(f"{who} answer to {word}.", fix, code="name-taken")


def judge_lineup(models: Sequence[PlannedModel]) -> Verdict:
    return find_worst_verdict(model.plan for model in models)


def gather_findings(models: Sequence[PlannedModel]) -> tuple[Finding, ...]:
    """Return the findings of all the models. One that holds for only some names them."""
    about: dict[str, dict[str, None]] = {}
    for model in models:
        for finding in model.plan.findings:
            about.setdefault(finding.message, {})[model.name] = None

    def name_models(finding: Finding) -> Finding:
        names = about[finding.message]
        is_named = finding.code == fit.NOT_TOGETHER or (len(names) == 1 and finding.subject in names)
        if len(names) == len(models) or is_named:
            return finding
        return replace(finding, message=f"{', '.join(names)}: {finding.message}")

    return tuple(map(name_models, sort_findings(finding for model in models for finding in model.plan.findings)))


def require_fit(models: Sequence[PlannedModel], *, force: bool) -> None:
    if judge_lineup(models) == "no" and not force:
        raise DoesNotFit(models)


def _plan_entry(name: str, overrides: Options, inputs: PlanInputs, contained: bool) -> PlannedModel:
    name, options = entries.resolve_model(name, overrides)
    if overrides.engine_path and not overrides.image:  # it outranks an image in sparkserve.toml
        options = replace(options, image=None)
    takes_default = contained and not options.image
    if takes_default:
        options = replace(options, image=_choose_default_image(name, options))
    model = plans.plan_model(name, options, inputs)
    newer = model.plan.facts.first_release
    if takes_default and newer and not options.engine_version:  # the default image is older than the architecture
        options = replace(options, image=_choose_default_image(name, replace(options, engine_version=newer)))
        model = plans.replan(model, options=options)
    return model


def _choose_default_image(name: str, options: Options) -> str:
    machine = machines.describe_machine(options)
    known = named.list_images(machine)
    loaders = engines.list_candidates(options, pinned.find_snapshot(name, options).format)
    by_name = {engine.name: engine for engine in loaders}
    engine = next((by_name[each] for each in known if each in by_name), loaders[0])
    if engine.name in known:
        return images.tag_default(known[engine.name], options.engine_version, machine)
    release = options.engine_version and engine.spell_release(options.engine_version).partition("+")[0]
    if engine.packaging and (image := engine.packaging.choose_image(machine, release)):
        return image
    raise InputError(f"No image of {engine.name} is known for this {machine.name}.", "Name one with --image.")
