"""The output check on a server that sparkserve did not start, and knows nothing about."""

import contextlib
import time

import httpx

from sparkserve.core.checkpoint import TASKS
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.engines import examples, routes
from sparkserve.runtime import api_key
from sparkserve.runtime.probe import output_check, parsing, tasks
from sparkserve.runtime.probe.client import Client
from sparkserve.startup import parser_advice, plan_vs_log
from sparkserve.startup.readiness import Readiness


def check_url(url: str, name: str | None) -> tuple[str, Readiness]:
    """Check the output of the server at a URL. Return the model that was asked, and the result."""
    deadline = time.monotonic() + output_check.SECONDS
    key, is_ours = api_key.find_url_key(base := parse_base_url(url))
    with contextlib.closing(Client(base, key, ours=is_ours)) as client:
        model = name or fetch_first_model(client)
        result = output_check.check_output(client, model, None, deadline - time.monotonic())
        if not any(sample.text or sample.ran_out for sample in result.samples):
            return model, _check_other_tasks(client, model, result.samples[0])
        accepted = plan_vs_log.fetch_acceptance(client)
        parsed = parsing.Parsing()
        if result.verdict != "gibberish" and result.samples[0].is_chat:
            parsed = parsing.check_parsing(client, model, tools=True, rate=result.rate)
    dead = [plan_vs_log.explain_dead_draft(accepted)] if accepted and plan_vs_log.is_dead(accepted) else []
    findings = *result.findings, *dead, *parser_advice.list_findings(parsed, None)
    return model, Readiness(result, findings, accepted, parsed)


def parse_base_url(text: str) -> str:
    if text.startswith("http+unix:///"):  # as `ps --json` gives it for an engine behind the gateway
        return text
    with contextlib.suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and "%" not in url.host and 0 < (url.port or 80) < 2**16:
            return str(url.copy_with(path=url.path.rstrip("/").removesuffix("/v1"), query=None, fragment=None))
    raise InputError("--url is not an HTTP address.", "Give one such as http://127.0.0.1:8000.")


def fetch_first_model(client: Client) -> str:
    try:
        return str(client.send(routes.MODELS, timeout=5).raise_for_status().json()["data"][0]["id"])
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        raise _explain_refusal(status, f"{status} for {routes.MODELS}") from None
    except httpx.HTTPError as error:
        raise _explain_refusal(None, repr(error)) from None
    except (ValueError, LookupError, TypeError):
        fix = "Check that it is an OpenAI-compatible server, or name the model with --name."
        raise SparkserveError("The server lists no model.", fix, code="no-answer") from None


def _check_other_tasks(client: Client, model: str, sample: output_check.Sample) -> Readiness:
    """Try the other tasks on a server that refused to generate, and raise if it does none of them."""
    other_tasks = [task for task in TASKS if task != "generate"] if sample.status else []
    for task in other_tasks:
        with contextlib.suppress(SparkserveError):
            result = tasks.check_task(client, examples.build_usual_example(task, model), output_check.SECONDS)
            return Readiness(result, result.findings)
    raise _explain_refusal(sample.status, sample.error or "no token arrived in time")


def _explain_refusal(status: int | None, detail: str) -> SparkserveError:
    fix = "Check the address, and that the server has finished loading."
    if status in (401, 403):
        fix = f"Put its API key in {api_key.KEY_VARIABLE}."
    return SparkserveError(f"The server did not answer: {detail}.", fix, code="no-answer")
