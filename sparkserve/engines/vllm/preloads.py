"""What a spare imports of vLLM, from entrypoints/cli/main.py and the start of an engine core."""

from sparkserve.core.plan import Plan
from sparkserve.core.preloads import Preloads

_COMMANDS = ("benchmark.main", "collect_env", "download_kernels", "launch", "openai", "preload", "run_batch", "serve")
_FRONT = (*(f"vllm.entrypoints.cli.{name}" for name in _COMMANDS), "vllm.v1.engine.async_llm")
# Those that are likelier to start CUDA come later. Llama stands for the layers that all models share.
_WORKER = (
    "vllm.v1.engine.core",
    "vllm.v1.core.sched.async_scheduler",
    "torch._inductor.compile_fx",
    "vllm.v1.worker.gpu_worker",
    "vllm.model_executor.models.llama",
    "vllm.compilation.backends",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.v1.attention.backends.flash_attn",
)
# Before 0.34, config/vllm.py sets a variable for some models, which the worker's modules read as they are imported.
_SET_VARIABLES_IN_0_25 = ("DeepseekV4", "MiniMaxM3")


def list_preloads(plan: Plan) -> Preloads:
    """Return the API server's modules, and the worker's too if it is forked and so inherits them."""
    release, architecture = plan.facts.release, plan.facts.checkpoint.architecture
    forks = plan.env.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork"
    is_unaffected = release.base[:2] == (0, 25) and not architecture.startswith(_SET_VARIABLES_IN_0_25)
    imports_alike = (release.base >= (0, 34) or is_unaffected) and not release.guessed
    return Preloads((*_FRONT, *(_WORKER if forks and imports_alike else ())), forks)
