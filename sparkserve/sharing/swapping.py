"""Plans the entries that a gateway swaps among: each alone, and then all on one machine."""

from collections.abc import Sequence
from dataclasses import replace

from sparkserve.core.command import LOOPBACK, is_loopback
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.options import Options
from sparkserve.core.planned import DEFAULT_INPUTS, IDLE, PlanInputs, PlannedModel
from sparkserve.placement import nodes, sites
from sparkserve.resolve import entries, gather, lineup
from sparkserve.sharing import allotting, room
from sparkserve.sharing.allotments import Division
from sparkserve.store import servers


def plan_division(names: Sequence[str], overrides: Options, inputs: PlanInputs = DEFAULT_INPUTS) -> Division:
    """Plan the named entries, or else all of sparkserve.toml, and divide the machine among them.

    An entry that cannot be served is listed among the faults, and stops no other.
    """
    served = ModelList()
    faults: dict[str, SparkserveError] = {}
    for name in entries.choose_names(names, overrides.project):
        try:
            served.admit(plan_alone(name, overrides, inputs))
        except SparkserveError as error:
            faults[name] = error
    division = allotting.allot_memory(served.models)
    return replace(division, faults=faults | dict(division.faults))


def preview_division(names: Sequence[str], overrides: Options) -> Division:
    """Plan as a new gateway would, which could give out the memory that a running one's engines hold."""
    division = plan_division(names, overrides, IDLE if servers.find_gateway() else DEFAULT_INPUTS)
    mistakes = [error for error in division.faults.values() if isinstance(error, InputError)]
    if mistakes and not division.allotments:
        raise mistakes[0]
    return division


def plan_alone(name: str, overrides: Options, inputs: PlanInputs = DEFAULT_INPUTS) -> PlannedModel:
    """Plan one entry with the machine to itself. Raises if no gateway could serve it."""
    (model,) = lineup.plan_models([name], overrides, inputs)
    if model.name == servers.GATEWAY_NAME:
        message = f"No model can be called {model.name}, which is the gateway's own name in `ps`, `logs` and `down`."
        raise InputError(message, "Give the entry another name.", code="name-taken")
    lineup.require_fit([model], force=False)
    if nodes.count_nodes(model.plan) > 1:
        raise InputError(f"{model.name} spans several machines.", "Serve it by itself: sparkserve up MODEL --hosts")
    return _drop_address(model)


class ModelList:
    """Models that one gateway can serve: they are planned for one machine, and no two answer to one name."""

    def __init__(self) -> None:
        self.models: list[PlannedModel] = []
        self._owners: dict[str, str] = {}

    def admit(self, model: PlannedModel) -> None:
        """Add a model, or raise if it clashes with those before it."""
        if taken := min((name for name in list_model_names(model) if name in self._owners), default=None):
            message = f"{self._owners[taken]} already answers to {taken}."
            raise InputError(message, "Give each model its own name and aliases.", code="name-taken")
        room.require_one_machine([*self.models[:1], model])
        self.add(model)

    def add(self, model: PlannedModel) -> None:
        """Add a model without a check, such as one that is running."""
        self.models.append(model)
        self._owners.update(dict.fromkeys(list_model_names(model), model.name))


def list_model_names(model: PlannedModel) -> dict[str, str | None]:
    """Return the names that a request may use. An adapter's comes with the name that the engine knows it by."""
    plan = model.plan
    typed = [value for each in plan.given.arguments if each.flag == plan.flags.served_name for value in each.values]
    own = [model.name, *model.options.aliases, *typed, *([] if model.options.name else [plan.facts.checkpoint.name])]
    pattern = plan.facts.engine.traits.adapters.request_name
    served = sites.place_locally(model).served_name
    return dict.fromkeys(own) | {
        name: pattern.format(model=served, adapter=name) for name in plan.settings.adapters or ()
    }


def _drop_address(model: PlannedModel) -> PlannedModel:
    """Return the model without a host and port of its own, and marked for a start that only the gateway can reach."""
    plan = model.plan
    args = tuple(word for each in sites.drop_host_and_port(plan).given.arguments for word in each.words)
    given = gather.read_given(plan.facts.engine, plan.facts.release, args, {}, plan.facts.project.folder)
    if not is_loopback(given.value(plan.flags.host) or LOOPBACK):
        raise InputError(f"The engine's config file would put {model.name} on the network.", "Take its host out.")
    options = replace(model.options, host=None, port=None, args=args)
    return replace(model, options=options, inputs=replace(model.inputs, is_private=True))
