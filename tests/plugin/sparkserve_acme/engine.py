from sparkserve.engines.vllm import Vllm


class Acme(Vllm):
    """A fork of vLLM under another name."""

    name = requirement = "acme"
    title = "Acme"
