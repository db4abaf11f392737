"""Gets a plan's checkpoints onto the disk, with progress."""

from sparkserve.checkpoint import download
from sparkserve.cli import activity
from sparkserve.core.plan import Plan
from sparkserve.resolve.options import Options


def for_start(plan: Plan, options: Options) -> bool:
    """True if anything was downloaded."""
    snapshots = [each.snapshot for each in (plan.facts.checkpoint, plan.draft) if each]
    wanted = [snapshot for snapshot in snapshots if download.missing(snapshot)]
    for snapshot in wanted:
        with activity.transfer(f"Downloading {snapshot.label}", download.bytes_left(snapshot)) as advance:
            download.fetch(snapshot, advance)
    return bool(wanted)
