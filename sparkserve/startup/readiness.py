"""What a server that answers must still show before it is called ready."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.settings import LOOKUP_METHODS, Settings
from sparkserve.diagnosis import signatures
from sparkserve.diagnosis.causes import Cause, Failure, diagnose_file
from sparkserve.engines import examples
from sparkserve.runtime.probe import fast_path, output_check, parsing, tasks
from sparkserve.runtime.probe.warm_up import warm_up
from sparkserve.runtime.supervisor import EngineProcess
from sparkserve.startup import parser_advice, plan_vs_log


@dataclass(frozen=True)
class Readiness:
    output: output_check.OutputCheck
    findings: tuple[Finding, ...] = ()
    draft_acceptance: float | None = None
    parsed: parsing.Parsing = field(default_factory=parsing.Parsing)
    prefix_hit: fast_path.PrefixHit | None = None
    lookup: fast_path.Lookup | None = None


def check_readiness(process: EngineProcess, ask: bool, on_phase: Callable[[str], None]) -> Readiness:
    """Check a server's log and answers, and raise a Failure for gibberish. Without `ask`, only read the log.

    A server that was ready before, and has slept since, has only its output checked again.
    """
    plan, log, is_starting = process.launch.plan, process.log, process.server.state == "starting"
    findings = list(send_warm_ups(process, on_phase)) if is_starting else []
    result, accepted, parsed = output_check.OutputCheck("skipped"), None, parsing.Parsing()
    if ask and plan.settings.load_format != "dummy":
        on_phase("checking its answers")
        result = _check_output(process)
        # These questions give a look-up nothing to find, so it gets one of its own below.
        if plan.settings.speculation not in (None, *LOOKUP_METHODS):
            accepted = plan_vs_log.fetch_acceptance(process.client) or log.number("draft_acceptance")
        if is_starting:
            parsed = _check_parsing(process, result.rate)
        findings += [*result.findings, *parser_advice.list_findings(parsed, plan)]
        process.require_alive()
    hit, lookup = _prove_fast_path(process) if ask and is_starting else (None, None)
    findings += [finding for proof in (hit, lookup) if proof for finding in proof.list_findings()]
    logged = diagnose_file(log.path, plan.facts.engine)
    fallbacks = [cause.finding for cause in logged if cause.kind == "warning"]
    findings += [*plan_vs_log.compare_with_log(plan, log, accepted), *fallbacks]
    return Readiness(result, tuple(findings), lookup.acceptance if lookup else accepted, parsed, hit, lookup)


def _prove_fast_path(process: EngineProcess) -> tuple[fast_path.PrefixHit | None, fast_path.Lookup | None]:
    plan, model = process.launch.plan, process.server.served_name
    if plan.facts.checkpoint.task != "generate":
        return None, None
    looks_up = plan.settings.speculation in LOOKUP_METHODS and plan.settings.load_format != "dummy"
    hit = fast_path.check_prefix_cache(process.client, model, plan, process.log)
    lookup = fast_path.check_lookup(process.client, model) if looks_up else None
    process.require_alive()
    return hit, lookup


def send_warm_ups(process: EngineProcess, on_phase: Callable[[str], None]) -> Iterator[Finding]:
    """Send the requests that may set off a compile: a sampled batch, and one for each adapter."""
    plan, model = process.launch.plan, process.server.served_name
    requests: dict[str, Callable[[float], object]] = {}
    if plan.facts.checkpoint.task == "generate" and plan.facts.engine.traits.abilities.builds_kernels:
        requests["a first batch"] = partial(warm_up, process.client, examples.build_example(plan.facts, model))
        if plan.settings.speculation in LOOKUP_METHODS:  # in that batch it finds nothing, so no guess is checked
            requests["a batch with drafts"] = partial(warm_up, process.client, fast_path.build_copying_example(model))
    for name in examples.name_adapters(plan.facts, model):
        requests[f"as the adapter {name}"] = partial(tasks.ask_first, process.client, plan, name)
    for subject, request in requests.items():
        try:
            process.wait_for_request(request, on_phase, f"answering {subject}")
        except SparkserveError as error:
            if error.code == "timeout":
                raise
            process.require_alive(after_seconds=2)
            yield Finding("warning", "warm-up", f"It failed at answering {subject}. {error.message}", error.fix)


def _check_output(process: EngineProcess) -> output_check.OutputCheck:
    facts, model = process.launch.plan.facts, process.server.served_name
    if facts.checkpoint.task == "generate":
        eager = " ".join(each.flag for each in facts.engine.spell(Settings(eager=True), facts.release.table))
        result = output_check.check_output(process.client, model, bool(facts.checkpoint.chat_template), eager=eager)
        process.require_alive(after_seconds=2 if any(sample.error for sample in result.samples) else 0)
    else:
        try:
            result = tasks.check_task(process.client, examples.build_example(facts, model), output_check.SECONDS)
        except SparkserveError as error:
            process.require_alive(after_seconds=2)
            result = output_check.OutputCheck("doubtful", findings=(error.finding(level="warning"),))
    if result.verdict == "gibberish":
        raise _explain_gibberish(process, result.findings[0])
    return result


def _check_parsing(process: EngineProcess, rate: float) -> parsing.Parsing:
    """Check that tool calls and thinking are parsed. It takes a whole answer, so other models are spared it."""
    checkpoint, settings = process.launch.plan.facts.checkpoint, process.launch.plan.settings
    template = settings.chat_template or checkpoint.chat_template
    is_parsed = settings.tool_parser or settings.reasoning_parser
    if checkpoint.task != "generate" or template == "" or not (is_parsed or parsing.may_think(template or "")):
        return parsing.Parsing()
    has_tools = bool(settings.tool_parser)
    return parsing.check_parsing(process.client, process.server.served_name, tools=has_tools, rate=rate)


def _explain_gibberish(process: EngineProcess, finding: Finding) -> Failure:
    with contextlib.suppress(OSError), process.server.log.open("a") as log:  # for `logs` and `diagnose`
        log.write(f"sparkserve: {finding.message}\n")
    known = [each for each in signatures.load_signatures() if each.code == finding.code]
    why, retries = (known[0].why, known[0].retry) if known else ("", ())
    cause = Cause("cause", "error", finding.code, why, finding.fix, finding.message, retry=retries)
    headline = f"{process.server.name} failed the output check, which --no-verify skips:"
    return Failure(headline, [cause], process.server.log, code=finding.code)
