"""Makes a build: checks the machine, gets the tool and the source, converts, verifies, and names the folder."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec import structs

from sparkserve import disk
from sparkserve.checkpoint import files, headers
from sparkserve.checkpoint.verify.checks import verify_snapshot
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Happened, Reporter, report_steps, report_transfer
from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.units import plural, size
from sparkserve.core.version import __version__
from sparkserve.engines.installed import compressor
from sparkserve.engines.installed.compressor import Compressor
from sparkserve.hardware import detect
from sparkserve.library import pull
from sparkserve.quantize import card, source, staging
from sparkserve.quantize.preview import BuildPreview
from sparkserve.quantize.staging import StagedBuild
from sparkserve.quantize.worker_process import WorkerSetup, run_worker
from sparkserve.resolve.snapshots import pinned, unpinned
from sparkserve.runtime import supervisor
from sparkserve.startup.provide import refuse_errors
from sparkserve.store import servers


@dataclass(frozen=True)
class BuildOptions:
    tool_path: Path | None = None  # the user's own environment
    install: bool = False  # without asking
    force: bool = False


@dataclass(frozen=True)
class FinishedBuild:
    bytes: int
    versions: Mapping[str, str]  # of the tools
    findings: tuple[Finding, ...]


def check_place(preview: BuildPreview) -> list[Finding]:
    """Return as a warning the error that a build would meet at its folder, for a dry run."""
    try:
        staging.check_target(preview)
        staging.check_disk(preview)
    except SparkserveError as error:
        return [error.finding(level="warning")]
    return []


def make_build(preview: BuildPreview, how: BuildOptions, reporter: Reporter) -> FinishedBuild:
    """Make the build, or go on with one that was cut short."""
    noticed = refuse_errors(preview.findings, reporter, force=how.force)
    staged, options, snapshot = StagedBuild(preview.folder), preview.options, preview.source.snapshot
    with disk.hold_lock(servers.BUILD_NAME, _refuse_second_build):
        supervisor.stop_servers(servers.list_builds())  # the worker of a run that was killed a moment ago
        staging.check_target(preview)
        staging.check_disk(preview)
        machine = detect.detect_machine(options.project.visible_gpus)
        floor = options.min_free or machine.host_floor_bytes
        gpu = _choose_gpu(preview, machine, floor, force=how.force)
        tool = _provide_tool(how, machine, reporter, offline=unpinned.is_offline(options))
        if isinstance(snapshot, pinned.Resolved):
            pull.fetch_snapshot(snapshot, options.project, reporter)
        legal = source.read_legal_files(snapshot, options)
        staged.drop_if_other(identity := _identify_build(preview, tool))
        staged.begin(identity)
        job = structs.replace(preview.job, device="cpu" if gpu is None else "cuda")
        job = structs.replace(job, trust_remote_code=options.trust_remote_code)
        disk.write(staged.work / "job.json", msgspec.json.encode(job))
        setup = WorkerSetup(tool, staged, snapshot.folder, gpu, floor)
        _calibrate(preview, setup, reporter)
        _convert(preview, setup, reporter)
        if _identify_build(preview, tool) != identity:
            raise SparkserveError(
                f"{snapshot.label} changed while it was read.", "Run this again.", code="build-failed"
            )
        _write_side_files(preview, staged, tool, legal)
        found = _verify(staged, reporter)
        staged.publish()
    total = sum(file.size for file in files.list_folder(staged.target).values())
    return FinishedBuild(total, tool.versions, (*noticed, *found, *_check_licence(snapshot, legal)))


def _refuse_second_build() -> NoReturn:
    message = "Another `sparkserve quantize` is running, and two would compete for memory."
    raise SparkserveError(message, "Wait for it, or stop it with Ctrl-C: it can resume.", code="busy")


def _choose_gpu(preview: BuildPreview, machine: Machine, floor: int, *, force: bool) -> int | None:
    """Return the GPU to compute on, or None for the CPU. Raise if the host lacks the memory."""
    on_host, on_device = preview.job.estimate_memory()
    if preview.calibration:  # the tool holds the layer that it runs, the next, and the embeddings
        parts, shape = preview.source.checkpoint.weights, preview.source.checkpoint.shape
        on_device = max(on_device, 3 * (parts.dense + parts.experts) // shape.layers + 2 * parts.embedding)
    gpu = max(machine.gpus, key=lambda each: each.free_bytes, default=None)
    if gpu and not machine.unified and gpu.free_bytes < on_device + machine.cuda_context_bytes:
        gpu = None
    need = on_host + (0 if gpu and not machine.unified else on_device)  # unified memory is one pool
    if need + floor > machine.host_free_bytes and not force:
        message = f"Converting takes about {size(need)} of memory, and {size(floor)} must stay free; "
        fix = "Stop what else holds memory (see sparkserve ps). To try all the same, add --force."
        raise SparkserveError(f"{message}{size(machine.host_free_bytes)} is available.", fix, code="host-memory")
    return gpu.index if gpu else None


def _provide_tool(how: BuildOptions, machine: Machine, reporter: Reporter, *, offline: bool) -> Compressor:
    if how.tool_path:
        return compressor.require_at(how.tool_path)
    if found := compressor.find_own():
        return found
    if offline or not (how.install or reporter.confirm_install(compressor.LABEL)):
        fix = f"{'With a network,' if offline else 'Add --yes, or'} run: sparkserve engine install {compressor.TITLE}"
        raise SparkserveError(f"{compressor.LABEL} is not installed.", fix, code="no-engine")
    with report_steps(reporter) as say:
        return compressor.install_own(machine, say)


def _identify_build(preview: BuildPreview, tool: Compressor) -> str:
    """Return a hash of all that decides the bytes of the build's weights."""
    snapshot = preview.source.snapshot
    inputs = [files.identify_file(snapshot, name) for name in sorted(snapshot.files)]
    return hashlib.sha256(msgspec.json.encode([__version__, tool.versions, inputs, preview.job])).hexdigest()


def _calibrate(preview: BuildPreview, setup: WorkerSetup, reporter: Reporter) -> None:
    work, layers = setup.staged.work, preview.source.checkpoint.shape.layers
    if not preview.calibration or (work / "scales.json").exists():
        return
    shutil.rmtree(work / "offload", ignore_errors=True)
    try:
        with report_steps(reporter) as step:
            step(f"loading the model, to calibrate it {_name_device(setup)} with {preview.calibration.describe()}")
            run_worker(setup, "calibrate", lambda layer: step(f"calibrating layer {layer + 1} of {layers}"))
    finally:
        shutil.rmtree(work / "offload", ignore_errors=True)


def _convert(preview: BuildPreview, setup: WorkerSetup, reporter: Reporter) -> None:
    parts, reported = preview.job.parts, 0
    left = [part for part in parts if not setup.staged.has(part)]
    if done := len(parts) - len(left):
        reporter.report(Happened(f"Resuming: {done:,} of {plural(len(parts), 'file')} are done."))
    title = f"Converting {preview.source.snapshot.label} {_name_device(setup)}"
    with report_transfer(reporter, title, sum(part.source_bytes for part in left)) as advance:

        def catch_up(count: int) -> None:
            nonlocal reported
            advance(count - reported)
            reported = count

        run_worker(setup, "convert", catch_up)


def _name_device(setup: WorkerSetup) -> str:
    return "on the CPU" if setup.gpu is None else f"on GPU {setup.gpu}"


def _write_side_files(preview: BuildPreview, staged: StagedBuild, tool: Compressor, legal: Mapping[str, bytes]) -> None:
    snapshot, folder = preview.source.snapshot, staged.folder
    for name in preview.source.side_files:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(snapshot.folder / name, folder / name)
    for name, content in legal.items():
        disk.write(folder / (card.SOURCE_CARD if name == source.CARD else name), content)
    disk.write(folder / source.CARD, card.write_card(preview, tool.versions, legal))
    declaration = json.loads((staged.work / "declaration.json").read_text())
    config = files.read_json(snapshot, files.CONFIG) | {"quantization_config": declaration}
    disk.write(folder / files.CONFIG, json.dumps(config, indent=2) + "\n")
    unconverted = [name for name in headers.list_shards(snapshot) if name not in preview.source.shards]
    _write_index(folder, [*(part.name for part in preview.job.parts), *unconverted])


def _write_index(folder: Path, shards: list[str]) -> None:
    written, total = Snapshot(folder, files.list_folder(folder)), 0
    places: dict[str, str] = {}
    for shard in shards:
        header = headers.read(written, shard)
        places |= dict.fromkeys(header.entries, shard)
        total += written.files[shard].size - header.payload_start
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}
    disk.write(folder / files.INDEX, json.dumps(index, indent=2) + "\n")


def _verify(staged: StagedBuild, reporter: Reporter) -> list[Finding]:
    """Run `verify --scales` on the build, and return its warnings. With an error, the build does not get its name."""
    found = verify_snapshot(files.read_folder(staged.folder), reporter, hashes=False, read_scales=True).findings
    named = [replace(each, message=each.message.replace(staged.folder.name, staged.target.name)) for each in found]
    if fault := next((each for each in named if each.level == "error"), None):
        fix = f"Check the source with sparkserve verify --hash. Then delete {staged.folder}, and run this again."
        raise SparkserveError(f"The build failed its check. {fault.message}", fix, code=fault.code)
    return named


def _check_licence(snapshot: Snapshot, legal: Mapping[str, bytes]) -> list[Finding]:
    if legal.keys() - {source.CARD} or card.find_licence_lines(legal):
        return []
    message = f"No licence of {snapshot.label} was found to copy."
    return [Finding("note", "no-licence", message, "It still applies: add it before you share the build.")]
