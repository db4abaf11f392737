"""Chooses a build's format, and plans the build as if it existed. No weights are downloaded."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.catalog import profiles
from sparkserve.checkpoint import headers, quantization, weights
from sparkserve.core.checkpoint import Checkpoint, File, Tensors
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.plan import Plan
from sparkserve.core.planned import IDLE
from sparkserve.core.units import size
from sparkserve.planning import fit, policy
from sparkserve.quantize.calibration import CalibrationText, read_calibration
from sparkserve.quantize.job import BuildJob, make_job
from sparkserve.quantize.knowledge import BuildFormat, BuildKnowledge, Keep, load_knowledge
from sparkserve.quantize.recipe import BuildRecipe, make_recipe
from sparkserve.quantize.source import SourceModel, read_source
from sparkserve.resolve import entries, machines, plans

_ENTRY_BYTES = 150  # of a tensor in a header and in the index, beyond its name's two copies


@dataclass(frozen=True)
class BuildRequest:
    """What the user asked of a build."""

    format: str | None = None
    folder: Path | None = None
    calibration: Path | None = None
    keep: tuple[str, ...] = ()
    linear_attention: bool = False


@dataclass(frozen=True)
class BuildPreview:
    """A build that is yet to be made."""

    options: Options
    source: SourceModel
    recipe: BuildRecipe
    why: str  # this format
    calibration: CalibrationText | None
    job: BuildJob
    folder: Path
    before: Plan  # of the source
    after: Plan
    findings: tuple[Finding, ...]

    @property
    def bytes(self) -> int:
        return self.after.facts.checkpoint.snapshot.size

    def sum_kept(self) -> Mapping[Keep, int]:
        """Return the bytes that stay as they are for each reason, the most first."""
        totals: Counter[Keep] = Counter()
        for shard in self.source.shards.values():
            for name in shard.keys() & self.recipe.kept.keys():
                totals[self.recipe.kept[name]] += shard[name].data_offsets[1] - shard[name].data_offsets[0]
        return dict(sorted(totals.items(), key=lambda item: (-item[1], item[0].name)))


def preview_build(model: str, request: BuildRequest, overrides: Options) -> BuildPreview:
    knowledge = load_knowledge()
    target = knowledge.find_format(request.format) if request.format else None
    if request.calibration and target and not target.calibrated:
        raise InputError(f"{target.name} needs no calibration.", "Leave --calibration out, or use --format nvfp4.")
    model, options = entries.resolve_model(model, overrides)
    options = replace(options, quantize=None)
    planner = _Planner(read_source(model, options), request, options, knowledge)
    if target:
        return planner.preview(target, "You asked for it.")
    if request.calibration:
        return planner.preview(next(each for each in knowledge.formats if each.calibrated), "You gave --calibration.")
    return planner.choose()


class _Planner:
    def __init__(self, source: SourceModel, request: BuildRequest, options: Options, knowledge: BuildKnowledge) -> None:
        self.source, self.request, self.options, self.knowledge = source, request, options, knowledge
        self.machine, self.rulebook = machines.describe_machine(options, IDLE), profiles.load_rulebook()
        self.before = self._plan(source.checkpoint)

    def choose(self) -> BuildPreview:
        """Return the first format that suits the GPU and whose build would run and fit, or else the last."""
        sm = self.machine.sm or 0
        *preferred, last = (each for each in self.knowledge.choices if not each.sms or sm in each.sms)
        passed = ""
        for choice in preferred:
            found = self.preview(self.knowledge.find_format(choice.format), passed + choice.why)
            if choice.format == last.format or (
                policy.fits(found.after) and not _list_new_errors(found.after, self.before)
            ):
                return found
            passed += f"As {choice.format} it would not {'run' if policy.fits(found.after) else 'fit'} here. "
        return self.preview(self.knowledge.find_format(last.format), passed + last.why)

    def preview(self, target: BuildFormat, why: str) -> BuildPreview:
        source, request = self.source, self.request
        recipe = make_recipe(source, target, self.knowledge, request.keep, linear_attention=request.linear_attention)
        if not recipe.groups:
            reasons = dict.fromkeys(each.name for each in recipe.kept.values())
            message = f"{target.name} can convert no layer of {source.snapshot.label}, which has: {', '.join(reasons)}."
            raise InputError(message, "Try another --format, or fewer --keep.", code="nothing-to-convert")
        text = read_calibration(request.calibration) if target.calibrated else None
        job = make_job(source, recipe, self.knowledge, text.samples if text else ())
        default = f"{source.snapshot.name.rpartition('/')[2]}-{target.name.upper()}"
        folder = Path(os.path.abspath(self.options.project.folder / os.path.expanduser(request.folder or default)))
        after = self._plan(_predict_checkpoint(source, recipe))
        findings = (*_check_gpu(target, self.machine, after, self.before), *_check_share(source, recipe))
        return BuildPreview(self.options, source, recipe, why, text, job, folder, self.before, after, findings)

    def _plan(self, checkpoint: Checkpoint) -> Plan:
        return plans.plan_checkpoint(checkpoint, self.options, IDLE, self.machine, self.rulebook)


def _predict_checkpoint(source: SourceModel, recipe: BuildRecipe) -> Checkpoint:
    """Return the checkpoint that the build will be. It lies where the source does, whose side files a plan reads."""
    made = [tensor for matrix in recipe.matrices for tensor in recipe.list_tensors(matrix)]
    shards, original = source.shards.values(), source.checkpoint
    made += [(name, each.dtype, each.shape) for shard in shards for name, each in shard.items() if name in recipe.kept]
    counts = Counter((headers.fold_name(name), dtype, shape) for name, dtype, shape in made)
    tensors = [
        Tensors(name, dtype, shape, count, count * math.prod(shape) * headers.BITS.get(dtype, 8) // 8)
        for (name, dtype, shape), count in counts.items()
    ]
    stored = sum(each.bytes for each in tensors) + sum(2 * len(name) + _ENTRY_BYTES for name, _, _ in made)
    listing = {name: source.snapshot.files[name] for name in source.side_files} | {"model.safetensors": File(stored)}
    activations = {"dynamic": "local"} if recipe.format.calibrated else None
    group = {"weights": {"num_bits": recipe.format.bits}, "input_activations": activations}
    declaration = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    config, layers = {**original.config, "quantization_config": declaration}, original.shape.layers
    parts = weights.tally_weights(named := weights.name_packed_experts(tensors), layers, not original.weights.head)
    return replace(
        original,
        snapshot=replace(original.snapshot, files=listing),
        tensors=named,
        config=config,
        weights=replace(parts, mtp=original.weights.mtp),  # which may lie in a file of its own
        quantization=quantization.read_quantization(named, layers, config, {}),
    )


def _list_new_errors(after: Plan, before: Plan) -> list[Finding]:
    """Return the errors of the build's plan that are neither the source's too nor about memory."""
    known = fit.CODES | {each.code for each in before.findings if each.level == "error"}
    return [each for each in after.findings if each.level == "error" and each.code not in known]


def _check_gpu(target: BuildFormat, machine: Machine, after: Plan, before: Plan) -> Iterator[Finding]:
    elsewhere = "To build for another machine, add --hardware NAME."
    if machine.sm is None:
        if not target.on_cpu:
            message = f"No NVIDIA GPU is visible, and serving {target.name} takes one."
            yield Finding("warning", "no-gpu", message, elsewhere)
        return
    gpu, errors = f"this {machine.name} (sm_{machine.sm})", _list_new_errors(after, before)
    if machine.sm < target.lowest_sm:
        message = f"No engine runs {target.name} on {gpu}: it takes sm_{target.lowest_sm} or later."
        yield Finding("error", "format-unsupported", message, elsewhere)
    elif errors:
        message = f"{after.facts.engine_label} would not run {target.name} on {gpu}. {errors[0].message}"
        yield Finding("error", "format-unsupported", message, f"{errors[0].fix}\n{elsewhere}".strip())
    elif machine.sm < target.native_sm:
        message = f"On {gpu} the engines run {target.name} with 16-bit activations, so only its smaller weights help."
        yield Finding("note", "weight-only", message)
    if policy.judge_memory(after) == "no":
        message = f"Even as {target.name} the model would not fit {gpu}."
        yield Finding("warning", "build-too-large", message, next(f.fix for f in after.findings if f.code in fit.CODES))


def _check_share(source: SourceModel, recipe: BuildRecipe) -> Iterator[Finding]:
    """Yield a warning if most of the language model's layers stay as they are."""
    parts = source.checkpoint.weights
    converted = sum(2 * matrix.rows * matrix.columns for matrix in recipe.matrices)
    if 2 * converted < (total := parts.dense + parts.experts):
        message = f"Only {size(converted)} of the layers' {size(total)} is converted, so the build gains little."
        yield Finding("warning", "little-converted", message, "See the reasons; another --format may take more.")
