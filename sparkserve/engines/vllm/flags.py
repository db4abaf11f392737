"""vLLM's command line."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from sparkserve.core.command import Site
from sparkserve.core.plan import Plan
from sparkserve.core.settings import KEPT_KV_SETTINGS, Argument, Misspelt, Settings
from sparkserve.core.table import Table
from sparkserve.engines.dialect import Dialect, find_python_module
from sparkserve.engines.options import Option, amount, count, mapping, name, named_path, number, spelled
from sparkserve.engines.vllm import offloading

_DRAFT_KEYS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
_EXAMPLE = '{"method": "mtp", "num_speculative_tokens": 2}'


def _read_context(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else amount(text)


class VllmDialect(Dialect):
    options = (
        Option("context", "--max-model-len", _read_context),
        Option("sequences", "--max-num-seqs", amount),
        Option("batched_tokens", "--max-num-batched-tokens", amount),
        Option("memory_fraction", "--gpu-memory-utilization", number),
        Option("kv_cache_bytes", "--kv-cache-memory-bytes", amount),
        Option("kv_cache_dtype", "--kv-cache-dtype", name),
        Option("block_size", "--block-size", count),
        Option("state_dtype", "--mamba-ssm-cache-dtype", name),
        Option("state_strategy", "--mamba-cache-mode", name),
        Option("tensor_parallel", "--tensor-parallel-size", count),
        Option("pipeline_parallel", "--pipeline-parallel-size", count),
        Option("data_parallel", "--data-parallel-size", count),
        Option("nodes", "--nnodes", count),
        Option("dtype", "--dtype", name),
        Option("quantization", "--quantization", name),
        Option("quantization_options", "--quantization-config", mapping),
        Option("load_format", "--load-format", name),
        Option("load_strategy", "--safetensors-load-strategy", name),
        Option("load_options", "--model-loader-extra-config", mapping),
        Option("offload_gib", "--cpu-offload-gb", number),
        Option("table_options", "--engram-config", mapping),
        Option("attention_backend", "--attention-backend", name),
        Option("gemm_backend", "--linear-backend", name),
        Option("moe_backend", "--moe-backend", name),
        Option("gdn_backend", "--gdn-prefill-backend", name),
        Option("tool_parser", "--tool-call-parser"),
        Option("reasoning_parser", "--reasoning-parser"),
        Option("effort_map", "--reasoning-effort-map", mapping),
        Option("sampling", "--override-generation-config", mapping),
        Option("config_overrides", "--hf-overrides", mapping),
        Option("text_only", "--language-model-only", means=True),
        Option("text_only", "--no-language-model-only", means=False),
        Option("eager", "--enforce-eager", means=True),
        Option("eager", "--no-enforce-eager", means=False),
        Option("prefix_caching", "--enable-prefix-caching", means=True),
        Option("prefix_caching", "--no-enable-prefix-caching", means=False),
        Option("window_cache", "--disable-hybrid-kv-cache-manager", means=False),
        Option("trust_remote_code", "--trust-remote-code", means=True),
        Option("trust_remote_code", "--no-trust-remote-code", means=False),
        Option("runner", "--runner", name),
        Option("chat_template", "--chat-template"),
        Option("lora", "--enable-lora", means=True),
        Option("lora", "--no-enable-lora", means=False),
        Option("lora_rank", "--max-lora-rank", count),
        Option("lora_slots", "--max-loras", count),
        Option("adapters", "--lora-modules", named_path),
    )
    draft_flags = ("--speculative-config", *_DRAFT_KEYS)
    secret_flags: ClassVar[Mapping[str, str | None]] = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}

    def recognise(self, words: Sequence[str]) -> int | None:
        module, length = find_python_module(words) or ("", 0)
        if module == "vllm.entrypoints.cli.main":
            return length + 1
        return length if module == "vllm.entrypoints.openai.api_server" else super().recognise(words)

    def flag_for(self, setting: str, table: Table) -> str | None:
        return offloading.FLAG if setting in KEPT_KV_SETTINGS else super().flag_for(setting, table)

    def read_draft(self, arguments: list[Argument], misspelt: list[Misspelt]) -> dict[str, Any]:
        config: dict[str, Any] = {}
        try:
            for argument in arguments:
                key = argument.key or _DRAFT_KEYS.get(argument.flag)
                config |= {key.replace("-", "_"): argument.value} if key else mapping(argument.value)
            tokens = config.pop("num_speculative_tokens", None)
            tokens = None if tokens is None else count(str(tokens))
        except ValueError as error:
            misspelt.append(Misspelt(argument, f"{error}; for example {_EXAMPLE}"))
            return {}
        if not config and not tokens:
            return {}
        model = str(config.pop("model", None) or "")
        method = str(config.pop("method", None) or _guess_method(model))
        method = "mtp" if method.endswith("_mtp") else method
        model = "" if method.startswith("ngram") else model
        return {"speculation": method, "draft_model": model or None, "draft_tokens": tokens, "draft_options": config}

    def spell_draft(self, settings: Settings) -> list[Argument]:
        tokens = settings.draft_tokens
        config = {"method": settings.speculation, "model": settings.draft_model, "num_speculative_tokens": tokens}
        config = {key: value for key, value in config.items() if value} | dict(settings.draft_options or {})
        return [Argument.of("--speculative-config", spelled(config))]

    def spell(self, settings: Settings, table: Table) -> list[Argument]:
        # Without this, vLLM rejects the requests that most clients send with tools.
        automatic = [Argument.of("--enable-auto-tool-choice")] if settings.tool_parser else []
        return super().spell(settings, table) + automatic

    def spell_adapter(self, name: str, path: str) -> str:
        # vLLM takes any word with a comma in it for JSON.
        return spelled({"name": name, "path": path}) if "," in path else super().spell_adapter(name, path)

    def spell_place(self, plan: Plan, site: Site) -> list[Argument]:
        place = super().spell_place(plan, site)
        if site.head:
            place += [Argument.of("--node-rank", str(site.rank)), Argument.of("--master-addr", site.head)]
            place += [Argument.of("--headless")] if site.rank else []
        return place


def _guess_method(model: str) -> str:
    """Guess the speculative method from the draft's name, as vLLM does when none is given."""
    signs = {"dflash": "dflash", "eagle3": "eagle3", "eagle-": "eagle", "ngram": "ngram"}
    return next((method for sign, method in signs.items() if sign in model.lower()), "draft_model")
