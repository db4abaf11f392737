"""What a plan loses when a pin moves, which the user must agree to, and what is left to do afterwards."""

import shlex
from collections.abc import Iterator

from sparkserve.checkpoint import files
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.finding import Finding
from sparkserve.core.plan import VERDICTS, Plan
from sparkserve.store import ledger


def list_losses(old: Plan, new: Plan) -> list[str]:
    """Return each way in which `new` is worse, as a clause. Plans that are refused are not compared."""
    if "no" in (old.verdict, new.verdict):
        return []
    was, now = old.effective.context or 0, new.effective.context or 0
    losses = []
    if VERDICTS.index(new.verdict) > VERDICTS.index(old.verdict):
        losses.append(f"its verdict goes from {old.verdict} to {new.verdict}")
    if now < was:
        losses.append(f"its context falls from {was:,} to {now:,} tokens")
    if old.settings.speculation and not new.settings.speculation:
        losses.append("it loses its draft")
    return losses


def list_next_steps(name: str, old: Snapshot, new: Snapshot) -> Iterator[Finding]:
    """Yield what is left to do once a pin has moved: the download, and emitted files that name the old commit."""
    if files.list_missing(new):
        fix = f"The next start downloads it. To do that now, run: {shlex.join(['sparkserve', 'pull', name])}"
        yield Finding("note", "not-downloaded", f"{new.label} is not downloaded yet.", fix)
    if stale := [*map(str, ledger.list_emitted_with(old.commit or ""))]:
        message = f"{old.label} is still what {', '.join(stale)} would serve."
        yield Finding("warning", "stale-output", message, "Pull the new revision, then run the same emit again.")
    else:
        message = f"Any unit or config that emit wrote for {old.label} still serves that revision."
        yield Finding("note", "stale-output", message, "Pull the new revision, then run the same emit again.")
