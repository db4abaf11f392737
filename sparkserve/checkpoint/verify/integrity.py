"""Checks that a checkpoint's shards, sizes and index agree, and that its files have their hashes."""

from dataclasses import dataclass, replace

from sparkserve import disk
from sparkserve.catalog import profiles
from sparkserve.checkpoint import download, files, headers, weights
from sparkserve.checkpoint.gguf import model as gguf_model
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.units import join_first, plural


@dataclass(frozen=True)
class Survey:
    """The faults and the size that a checkpoint's headers show."""

    findings: tuple[Finding, ...] = ()
    payload_bytes: int = 0  # the shards without their headers
    readable: bool = True


@dataclass(frozen=True)
class _Shard:
    folded: headers.Folded
    header_bytes: int
    unlisted: list[str]  # tensors that the index does not place here
    listed: int


def check_missing_files(snapshot: Snapshot) -> list[Finding]:
    """Return an error if any of a snapshot's files is not on disk at its pinned size."""
    missing = files.list_missing(snapshot)
    if not missing:
        return []
    others = f", and {plural(len(missing) - 1, 'other file')} also need fetching" if len(missing) > 1 else ""
    message = f"{missing[0]} of {snapshot.label} {files.describe_shortfall(snapshot, missing[0])}{others}."
    return [Finding("error", "incomplete", message, f"Run: sparkserve pull {snapshot.exact_name}")]


def survey_headers(snapshot: Snapshot) -> Survey:
    """Check that the shards and the index agree, from the headers alone, on disk or on the Hub."""
    names = [name for name in snapshot.files if files.is_weights(name) or name == files.INDEX]
    key = [files.identify_file(snapshot, name) for name in names]
    try:
        if snapshot.format == "gguf":  # reading it makes every check
            tensors = gguf_model.read_model(snapshot, profiles.load_rulebook().config_defaults).tensors
            return Survey((), sum(each.bytes for each in tensors))
        return disk.cache_result("surveys", (snapshot.label, key), Survey, lambda: _read_survey(snapshot))
    except InputError as error:
        if error.code != "damaged":
            raise
        return Survey((error.finding(),), readable=False)


def check_hashes(snapshot: Snapshot, advance: download.Advance) -> list[Finding]:
    from concurrent.futures import ThreadPoolExecutor

    def is_intact(name: str) -> bool:
        is_changed = files.has_wrong_hash(snapshot.folder / name, snapshot.files[name], advance)
        return not is_changed or files.is_edited(snapshot, name)

    names = [name for name, file in snapshot.files.items() if files.has_hash(file)]
    with ThreadPoolExecutor(4) as pool:
        wrong = [name for name, intact in zip(names, pool.map(is_intact, names), strict=True) if not intact]
    faults = (files.explain_damage(snapshot, name, "does not match its hash") for name in wrong)
    found = [replace(fault.finding(), code="wrong-hash") for fault in faults]
    if unknown := len(snapshot.files) - len(names):
        message = f"No hash is known for {plural(unknown, 'file')} of {snapshot.label}, so their content is unchecked."
        found.append(Finding("warning", "no-hash", message, "Hashes come from the Hub: use a repo id, and pin it."))
    return found


def _read_survey(snapshot: Snapshot) -> Survey:
    index = headers.read_index(snapshot)
    places = index.weight_map if index else {}
    shards = headers.list_shards(snapshot, index)
    names = [name for name in shards if name.endswith(".safetensors")]

    def survey_shard(name: str) -> _Shard | Finding:
        try:
            header = headers.read(snapshot, name)
            unlisted = [tensor for tensor in header.entries if places.get(tensor) != name] if index else []
            folded = headers.fold_experts(snapshot, name, header)
            return _Shard(folded, header.payload_start, unlisted, len(header.entries) - len(unlisted))
        except InputError as error:
            if error.code != "damaged":
                raise
            return error.finding()

    results = list(headers.map_shards(snapshot, names, survey_shard))
    parts = [part for part in results if isinstance(part, _Shard)]
    if len(parts) < len(names):
        return Survey(tuple(part for part in results if isinstance(part, Finding)), readable=False)
    headers.read_tensors(snapshot, (part.folded for part in parts))  # spares the next reader a pass
    stored = sum(files.measure_size(snapshot, name) for name in shards)
    payload = stored - sum(part.header_bytes for part in parts)
    if not index:
        return Survey((), payload)
    found = [*_compare_with_index(snapshot, places, names, parts), *_find_sidecars(snapshot, shards)]
    # Some writers count the headers, and some do not.
    if index.total_size and not payload <= index.total_size <= stored:
        message = f"The index of {snapshot.label} gives {index.total_size:,} bytes, and its shards hold {payload:,}."
        found.append(Finding("warning", "index-size", f"{message} Each shard is whole, so the index may be stale."))
    return Survey(tuple(found), payload)


def _compare_with_index(
    snapshot: Snapshot, places: dict[str, str], names: list[str], parts: list[_Shard]
) -> list[Finding]:
    found = []
    if unlisted := [tensor for part in parts for tensor in part.unlisted]:
        message = f"The index of {snapshot.label} omits or misplaces {_summarize_tensors(unlisted)}."
        found.append(Finding("warning", "not-in-index", f"{message} The engines load them all the same."))
    if sum(part.listed for part in parts) < len(places):
        held = set().union(*headers.map_shards(snapshot, names, lambda name: set(headers.read(snapshot, name).entries)))
        if absent := [tensor for tensor, shard in places.items() if tensor not in held and shard in names]:
            needed = any(weights.classify_tensor(tensor, 2**31) not in ("mtp", "vision") for tensor in absent)
            message = f"The index of {snapshot.label} lists {_summarize_tensors(absent)}, which no shard holds."
            fix = "Its shards and index may be from different uploads: fetch both again, or use another revision."
            found.append(Finding("error" if needed else "warning", "missing-tensors", message, fix))
    return found


def _find_sidecars(snapshot: Snapshot, shards: list[str]) -> list[Finding]:
    """Return a warning if there are safetensors files that the index omits, which the engines will not load."""
    at_top = (name for name in snapshot.files if name.endswith(".safetensors") and "/" not in name)
    loaded = {*shards, headers.find_draft_file(snapshot)}
    if not (omitted := [name for name in at_top if name not in loaded]):
        return []
    message = f"The index of {snapshot.label} omits {join_first(omitted)}."
    fix = f"The engines load only the files in the index. If these are needed, add their tensors to {files.INDEX}."
    return [Finding("warning", "sidecar", message, fix)]


def _summarize_tensors(tensors: list[str]) -> str:
    return f"{plural(len(tensors), 'tensor')}, such as {tensors[0][:120]}"
