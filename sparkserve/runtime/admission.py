"""What a server that answers must still show before it is called ready."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from sparkserve.core.finding import Finding
from sparkserve.runtime import diagnosis, readback, signatures, verify
from sparkserve.runtime.diagnosis import Cause, Failure
from sparkserve.runtime.supervisor import Running


@dataclass(frozen=True)
class Report:
    output: verify.Result
    findings: tuple[Finding, ...] = ()
    draft_acceptance: float | None = None


def check(running: Running, ask: bool, on_phase: Callable[[str], None]) -> Report:
    """Raises a Failure for gibberish. Without `ask`, only the log is read."""
    plan, log = running.launch.plan, running.log
    checkpoint = plan.facts.checkpoint
    result, accepted = verify.Result("skipped"), None
    if ask and checkpoint.task == "generate" and plan.settings.load_format != "dummy":
        on_phase("checking its answers")
        result = verify.check(running.client, running.server.served_name, bool(checkpoint.chat_template))
        running.require_alive(after_seconds=2 if any(sample.error for sample in result.samples) else 0)
        if result.verdict == "gibberish":
            raise _gibberish(running, result.findings[0])
        if plan.settings.speculation:
            accepted = readback.acceptance(running.client) or log.number("draft_acceptance")
    logged = diagnosis.of_file(log.path, plan.facts.engine)
    fallbacks = [cause.finding for cause in logged if cause.kind == "warning"]
    return Report(result, (*result.findings, *readback.findings(plan, log, accepted), *fallbacks), accepted)


def _gibberish(running: Running, finding: Finding) -> Failure:
    with contextlib.suppress(OSError), running.server.log.open("a") as log:  # for `logs` and `diagnose`
        log.write(f"sparkserve: {finding.message}\n")
    known = [each for each in signatures.known() if each.code == finding.code]
    why, retries = (known[0].why, known[0].retry) if known else ("", ())
    cause = Cause("cause", "error", finding.code, why, finding.fix, finding.message, retry=retries)
    headline = f"{running.server.name} failed the output check, which --no-verify skips:"
    return Failure(headline, [cause], running.server.log, code=finding.code)
