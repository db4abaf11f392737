"""What a plan loses when a pin moves, which the user must agree to."""

from sparkserve.core.plan import VERDICTS, Plan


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
