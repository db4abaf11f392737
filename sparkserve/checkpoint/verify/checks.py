"""Runs the checks of `verify` in order, as far as the files can be read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from sparkserve.catalog import profiles
from sparkserve.checkpoint import files, read
from sparkserve.checkpoint.verify import export_faults, integrity, scales
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.events import Reporter, report_transfer
from sparkserve.core.finding import Finding, sort_findings

CheckName = Literal["structure", "hashes", "scales"]


@dataclass(frozen=True)
class Verification:
    snapshot: Snapshot
    results: Mapping[CheckName, list[Finding]]  # of each check that could be made

    @property
    def findings(self) -> tuple[Finding, ...]:
        return sort_findings(finding for found in self.results.values() for finding in found)

    @property
    def is_intact(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


def verify_snapshot(snapshot: Snapshot, reporter: Reporter, *, hashes: bool, read_scales: bool) -> Verification:
    if absent := integrity.check_missing_files(snapshot):
        return Verification(snapshot, {"structure": absent})
    survey = integrity.survey_headers(snapshot)
    results: dict[CheckName, list[Finding]] = {"structure": [*survey.findings, *files.describe_edits(snapshot)]}
    if hashes:
        total = sum(file.size for file in snapshot.files.values() if file.hash)
        with report_transfer(reporter, f"Hashing {snapshot.label}", total) as advance:
            results["hashes"] = integrity.check_hashes(snapshot, advance)
    if not survey.readable or any(finding.level == "error" for finding in results.get("hashes", ())):
        return Verification(snapshot, results)
    checkpoint = read.read_checkpoint(snapshot, profiles.load_rulebook().config_defaults)
    results["structure"] += export_faults.find_faults(checkpoint)
    if read_scales and (total := scales.count_bytes(checkpoint)):
        with report_transfer(reporter, f"Reading the scales of {snapshot.label}", total) as advance:
            results["scales"] = [*scales.find_faults(snapshot, advance)]
    return Verification(snapshot, results)
