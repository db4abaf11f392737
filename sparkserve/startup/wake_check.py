"""The quick check after a wake: the engine must have its name, and say what it said before it first slept."""

import httpx

from sparkserve.core.errors import SparkserveError
from sparkserve.engines import routes
from sparkserve.runtime.probe import tasks
from sparkserve.runtime.supervisor import EngineProcess
from sparkserve.startup import readiness

_SECONDS = 120
_FIX = "To stop it in place of sleep, set sleep_level = 0."


def take_sample(process: EngineProcess, seconds: float = _SECONDS) -> object:
    """Return the engine's answer to one short request."""
    return tasks.ask_first(process.client, process.launch.plan, process.server.served_name, seconds)


def require_same_answer(process: EngineProcess, before: object, seconds: float) -> None:
    """Raise if the engine answers wrongly after a wake.

    Kernels may round differently from one call to the next, so another answer leads to the whole output check.
    """
    _require_same_name(process, seconds)
    if take_sample(process, seconds) == before:
        return
    verdict = readiness.check_readiness(process, True, lambda _: None).output.verdict
    if verdict not in ("passed", "skipped"):
        message = f"{process.server.name} answers differently since it woke, and its answers are {verdict}."
        raise SparkserveError(message, _FIX, code="wrong-after-wake")


def _require_same_name(process: EngineProcess, seconds: float) -> None:
    """Raise if the engine no longer lists the model. SGLang chats under any name, so an answer does not show it."""
    server = process.server
    try:
        names = [model["id"] for model in process.client.send(routes.MODELS, seconds).raise_for_status().json()["data"]]
    except (httpx.HTTPError, LookupError, TypeError, ValueError) as error:
        message = f"{server.name} does not list its models since it woke: {error!r}."
        raise SparkserveError(message, _FIX, code="no-answer") from None
    if server.served_name not in names:
        message = f"{server.name} has lost the name {server.served_name} since it woke."
        raise SparkserveError(message, _FIX, code="wrong-after-wake")
