"""From the MODEL arguments of one command to a plan for each."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.plan import VERDICTS, Plan, Verdict
from sparkserve.engines import images
from sparkserve.hardware import named
from sparkserve.resolve import entries, machines, plans, sites
from sparkserve.resolve.options import Options


@dataclass(frozen=True)
class Member:
    options: Options
    plan: Plan

    @property
    def name(self) -> str:
        return sites.server_name(self.plan, self.options)


def of(
    models: Sequence[str], values: Mapping[str, Any], *, idle: bool = False, contained: bool = False
) -> list[Member]:
    """Each is planned as if it ran alone. No models means those of sparkserve.toml.

    With `contained`, one that names no image gets the image of the hardware profile.
    """
    models = models or entries.names()
    if not models:
        raise InputError("No model was named, and no sparkserve.toml lists any.", "Give a MODEL.", code="no-models")
    if single := next((key for key in ("name", "aliases") if values.get(key) and len(models) > 1), None):
        fix = f"Give each model its own {single} in sparkserve.toml."
        raise InputError(f"Several models cannot share one {single.removesuffix('es')}.", fix)
    members = [_member(model, values, idle, contained) for model in models]
    names = [name for member in members for name in dict.fromkeys((member.name, *member.options.aliases))]
    if twice := next((name for name in names if names.count(name) > 1), None):
        fix = "Give each a name of its own: sparkserve add MODEL --name NAME"
        raise InputError(f"Two of the models are called {twice}.", fix, code="name-taken")
    return members


def verdict(made: Iterable[Plan]) -> Verdict:
    """The worst."""
    return max((plan.verdict for plan in made), key=VERDICTS.index)


def _member(model: str, values: Mapping[str, Any], idle: bool, contained: bool) -> Member:
    model, options = entries.resolve(model, values)
    options = replace(options, idle=idle)
    if values.get("engine_path") and not values.get("image"):  # it outranks an image in sparkserve.toml
        options = replace(options, image=None)
    is_default = contained and not options.image
    options = replace(options, image=_default_image(options)) if is_default else options
    plan = plans.plan(model, options)
    if is_default and plan.facts.first_release and not options.engine_version:  # it is older than the architecture
        options = replace(options, image=_default_image(replace(options, engine_version=plan.facts.first_release)))
        plan = plans.again(plan, options)
    if (install := plan.facts.release.install) and install.found_by == images.GUESS:
        message = f"The image {options.image} is not here, so it is taken to hold {plan.facts.engine_label}."
        guess = Finding("warning", "assumed-release", message, "Pull it first, or give --engine-version.")
        plan = replace(plan, findings=tuple(guess if f.code == "unknown-release" else f for f in plan.findings))
    return Member(options, plan)


def _default_image(options: Options) -> str:
    machine, profiles = machines.machine(options), named.all_profiles()
    # The engines' own images, which the H100's profile names, are built for every recent discrete GPU.
    usual = profiles["h100" if machine.gpus else "cpu"]
    known = profiles.get(machine.profile or "", usual).images or usual.images
    engine = (options.engine or next(iter(known), "vllm")).lower()
    if engine not in known:
        raise InputError(f"No image of {engine} is known for this {machine.name}.", "Name one with --image.")
    image, version = known[engine], options.engine_version
    if version and images.version_in_tag(image):
        return re.sub(r":v[\d.]+", lambda _: f":v{version.removeprefix('v').partition('+')[0]}", image)
    return image
