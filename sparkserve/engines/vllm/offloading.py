"""vLLM's offloading connector, from v1/kv_offload.

It names a block by its tokens, the adapter's name and path, and the model's path, KV type and parallel sizes. The
weights, the release and all other settings are not in the name. It never deletes a block from disk.
"""

from pathlib import Path

from sparkserve.core.kv_connector import KvConnector
from sparkserve.core.plan import Plan
from sparkserve.engines.options import spelled
from sparkserve.engines.vllm import behaviours

FLAG = "--kv-transfer-config"
_NEEDED = (behaviours.SLEEP_KEEPS_OFFLOADED_KV, behaviours.OFFLOAD_NAMED_BY_ENGINE, behaviours.LOST_BLOCK_IS_A_MISS)
_CLASHES = {
    FLAG: "gives it a connector of your own",
    "--kv-offloading-size": "gives it a connector of your own",
    "--use-replayssm": "works with no connector",
    "--calculate-kv-scales": "gives each start other scales",
    "--weight-transfer-config": "lets the weights change while it runs",
    "--model-weights": "names weights that sparkserve does not watch",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "lets an adapter change under its name",
}
_NEUTRAL = frozenset(
    {
        *("--host", "--port", "--uds", "--served-model-name", "--api-key", "--hf-token", "--config"),
        *("--gpu-memory-utilization", "--kv-cache-memory-bytes", "--num-gpu-blocks-override", "--max-num-seqs"),
        *("--enable-sleep-mode", "--sleep-preserve-parameter-names", "--safetensors-load-strategy"),
        *("VLLM_API_KEY", "VLLM_SERVER_DEV_MODE", "VLLM_WORKER_MULTIPROC_METHOD", "VLLM_LOGGING_LEVEL"),
    }
)


def _find_obstacle(plan: Plan) -> str | None:
    if not all(each.holds(plan.facts.release) for each in _NEEDED):
        return f"{plan.facts.engine_label} is too old to keep it safely; 0.34 can."
    for name, effect in _CLASHES.items():
        if plan.given.value(name) is not None or plan.given.env.get(name, "0").lower() not in ("0", "false"):
            return f"{name} {effect}."
    if "expandable_segments:True" in "".join(plan.given.env.values()):
        return "vLLM's connector does not work with PyTorch's expandable segments."
    return None


def _spell(label: str, ram_bytes: int, folder: Path | None) -> tuple[str, ...]:
    tiers = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [{"type": "fs", "root_dir": str(folder)}]}
    config = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "engine_id": label,
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"cpu_bytes_to_use": ram_bytes, **(tiers if folder else {})},
    }
    return FLAG, spelled(config)


CONNECTOR = KvConnector(_find_obstacle, _spell, "vllm_offload_{label}.mmap*", _NEUTRAL)
