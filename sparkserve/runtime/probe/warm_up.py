"""Makes a server compile, before it is called ready, the kernels that its first real batch would stall on."""

from typing import Any

from sparkserve.core.background import start_call
from sparkserve.engines.examples import Example
from sparkserve.runtime.probe.client import Client

# Each way of sampling may have a kernel of its own, and a batch that is all greedy uses none of them.
_SAMPLINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "presence_penalty": 0.5},
)
_PLAIN = {"temperature": 1, "top_p": 1}
_TOKENS = 8  # enough for requests that are sent together to share a batch
_PLAIN_TOKENS = 4  # enough for a draft to be checked


def warm_up(client: Client, example: Example, timeout: float) -> None:
    """Send a batch of mixed samplings, and then one plain request, to compile their kernels.

    In the batch, plain sampling would take the others' kernel. Raises as `ask` does.
    """

    def ask(sampling: dict[str, Any], tokens: int = _TOKENS) -> None:
        client.ask(example.route, example.body | sampling | {"max_tokens": tokens}, timeout)

    for call in [start_call(ask, sampling) for sampling in _SAMPLINGS]:
        call.result()
    ask(_PLAIN, _PLAIN_TOKENS)
