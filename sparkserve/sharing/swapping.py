"""Plans the entries that a gateway swaps among: each alone, and then all on one machine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from sparkserve.core.command import LOOPBACK, is_loopback
from sparkserve.core.entry_kinds import PeerEntry, ProgramEntry
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.options import Options
from sparkserve.core.planned import DEFAULT_INPUTS, IDLE, PlanInputs, PlannedModel
from sparkserve.placement import nodes, sites
from sparkserve.resolve import gateway_entries, gather, lineup, machines
from sparkserve.sharing import allotting, programs, room
from sparkserve.sharing.allotments import Allotment, Division
from sparkserve.store import servers

ServedEntry = PlannedModel | ProgramEntry | PeerEntry


def plan_division(names: Sequence[str], overrides: Options, inputs: PlanInputs = DEFAULT_INPUTS) -> Division:
    """Plan the named entries, or else all of sparkserve.toml, and divide the machine among them.

    An entry that cannot be served is listed among the faults, and stops no other.
    """
    served = EntryList()
    faults: dict[str, SparkserveError] = {}
    for name in gateway_entries.choose_names(names, overrides.project):
        try:
            served.admit(plan_entry(name, overrides, inputs))
        except SparkserveError as error:
            faults[name] = error
    division = divide_among(served.entries, inputs)
    return replace(division, faults=faults | dict(division.faults))


def preview_division(names: Sequence[str], overrides: Options) -> Division:
    """Plan as a new gateway would, which could give out the memory that a running one's engines hold."""
    division = plan_division(names, overrides, IDLE if servers.find_gateway() else DEFAULT_INPUTS)
    mistakes = [error for error in division.faults.values() if isinstance(error, InputError)]
    if mistakes and division.is_empty:
        raise mistakes[0]
    return division


def divide_among(
    served: Sequence[ServedEntry],
    inputs: PlanInputs,
    running: Mapping[str, Allotment] | None = None,
    earlier: Mapping[str, Allotment] | None = None,
) -> Division:
    """Divide the machine among entries of every kind. `running` and `earlier` are as for `allot_memory`."""
    models = [each for each in served if isinstance(each, PlannedModel)]
    commands = [each for each in served if isinstance(each, ProgramEntry)]
    peers = {each.name: each for each in served if isinstance(each, PeerEntry)}
    if not (models or commands):
        return Division({}, {}, peers=peers)
    machine = (
        room.find_common_machine(models)
        if models
        else machines.describe_machine(replace(commands[0].options, env={}), inputs)
    )
    rooms = room.measure_room_by_gpu(machine, room.list_free_bytes(machine))
    taken = programs.add_to_division(Division({}, rooms), commands).sum_resident_bytes()
    division = allotting.allot_memory(models, running, earlier, taken) if models else Division({}, rooms)
    return programs.add_to_division(replace(division, peers=peers, machine=machine), commands)


def plan_entry(name: str, overrides: Options, inputs: PlanInputs = DEFAULT_INPUTS) -> ServedEntry:
    """Read or plan an entry of any kind, with the machine to itself. Raises if no gateway could serve it."""
    entry = gateway_entries.find_trusted(name, overrides) or _plan_alone(name, overrides, inputs)
    if entry.name == servers.GATEWAY_NAME:
        message = f"No model can be called {entry.name}, which is the gateway's own name in `ps`, `logs` and `down`."
        raise InputError(message, "Give the entry another name.", code="name-taken")
    return entry


def _plan_alone(name: str, overrides: Options, inputs: PlanInputs) -> PlannedModel:
    (model,) = lineup.plan_models([name], overrides, inputs)
    lineup.require_fit([model], force=False)
    if nodes.count_nodes(model.plan) > 1 and not model.options.hosts:
        raise InputError(f"{model.name} spans several machines.", "Name them: sparkserve add MODEL --hosts A,B")
    return _drop_address(model)


class EntryList:
    """Entries that one gateway can serve: they are planned for one machine, and no two answer to one name."""

    def __init__(self) -> None:
        self.entries: list[ServedEntry] = []
        self._owners: dict[str, str] = {}

    def admit(self, entry: ServedEntry) -> None:
        """Add an entry, or raise if it clashes with those before it."""
        if taken := min((name for name in _list_names(entry) if name in self._owners), default=None):
            message = f"{self._owners[taken]} already answers to {taken}."
            raise InputError(message, "Give each model its own name and aliases.", code="name-taken")
        if isinstance(entry, PlannedModel):
            room.require_one_machine([next((e for e in self.entries if isinstance(e, PlannedModel)), entry), entry])
        self.add(entry)

    def add(self, entry: ServedEntry) -> None:
        """Add an entry without a check, such as one that is running."""
        self.entries.append(entry)
        self._owners.update(dict.fromkeys(_list_names(entry), entry.name))


def _list_names(entry: ServedEntry) -> Iterable[str]:
    return list_model_names(entry) if isinstance(entry, PlannedModel) else entry.names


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
