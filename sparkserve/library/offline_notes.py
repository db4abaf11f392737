"""What an engine fetches by itself as it starts, which no pin covers."""

import os
from collections.abc import Iterator
from dataclasses import replace

from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.plan import Plan
from sparkserve.resolve import plans


def list_engine_downloads(model: str, options: Options) -> list[Finding]:
    """For a model that is in the cache."""
    try:
        return list(_list_notes(plans.plan_model(model, replace(options, offline=True)).plan))
    except SparkserveError as error:
        return [error.finding("It cannot be planned here. ", "warning")]


def _list_notes(plan: Plan) -> Iterator[Finding]:
    facts, env = plan.facts, {**os.environ, **plan.env}
    install, packages = facts.release.install, facts.release.packages
    if not facts.engine.traits.abilities.builds_kernels:
        return
    if facts.machine.gpus and "flashinfer" in packages and not (install and "flashinfer-cubin" in packages):
        tool = install.executable.with_name("flashinfer") if install else "flashinfer"
        message = f"{facts.engine_label} downloads FlashInfer's cubins when it first needs them."
        fix = f"Before going offline, install the matching flashinfer-cubin package or run: {tool} download-cubin"
        yield Finding("note", "engine-downloads", message, fix)
    # oss-harmony has the vocabulary built in; openai-harmony downloads it.
    has_vocabulary = "oss-harmony" in packages or env.get("TIKTOKEN_ENCODINGS_BASE")
    if facts.checkpoint.model_type == "gpt_oss" and not has_vocabulary:
        message = f"{facts.engine_label} may download gpt-oss's vocabulary as it starts; that is not in the repo."
        fix = (
            "Before going offline, save https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken "
            "in a folder, and set TIKTOKEN_ENCODINGS_BASE to that folder in the model's env."
        )
        yield Finding("note", "engine-downloads", message, fix)
