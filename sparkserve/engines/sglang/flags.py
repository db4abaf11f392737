"""SGLang's command line."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from sparkserve.core.command import Command, Site, format_url
from sparkserve.core.plan import Plan
from sparkserve.core.release import Install, parse_version
from sparkserve.core.settings import Argument, Given, Misspelt, Settings
from sparkserve.core.table import Table
from sparkserve.engines.dialect import Dialect, find_python_module
from sparkserve.engines.options import Option, amount, count, mapping, name, named_path, number

_MODULE = "sglang.launch_server"
_RENDEZVOUS_PORT = 29501
_NO_PREFILL_GRAPHS = "--disable-prefill-cuda-graph"
_ALGORITHMS = {"mtp": "NEXTN", "draft_model": "STANDALONE"}  # the rest are the same in capitals
_ALGORITHM, _MODEL, _STEPS, _TOP_K, _TOKENS = (
    f"--speculative-{part}" for part in ("algorithm", "draft-model-path", "num-steps", "eagle-topk", "num-draft-tokens")
)
_DSPARK_BLOCK = "--speculative-dspark-block-size"
# A draft's options, by our name for each. With no value, a flag is a switch.
_DRAFT_OPTIONS = {"adaptive": "--speculative-adaptive", "breadth": "--speculative-ngram-max-bfs-breadth"}


def _pair_dspark_counts(given: Given) -> Given:
    """Add whichever of DSpark's two counts the user left out. SGLang stops unless they differ by one."""
    for typed, other, step in ((_TOKENS, _DSPARK_BLOCK, -1), (_DSPARK_BLOCK, _TOKENS, 1)):
        value = given.value(typed) or ""
        if value.isdecimal() and given.value(other) is None:
            return replace(given, arguments=(*given.arguments, Argument.of(other, str(int(value) + step))))
    return given


def _read_chunk_size(text: str) -> int:
    return 16384 if text == "-1" else amount(text)  # with chunks off, --max-prefill-tokens bounds a batch


def _find_vllm_spelling(argument: Argument, table: Table) -> Misspelt | None:
    """Return the correction for an argument that is spelled as vLLM takes it and SGLang does not, or None."""
    sized = argument.flag in ("--context-length", "--max-total-tokens", "--chunked-prefill-size")
    suffix = "K" if parse_version(table.release) > (0, 5, 9) else "KkM"
    if sized and re.fullmatch(rf"[1-9]\d{{0,8}}[{suffix}]", argument.value):
        return Misspelt(argument, "a plain number", Argument.of(argument.flag, str(amount(argument.value))))
    if argument.flag and argument.words and "_" in argument.words[0].partition("=")[0]:
        return Misspelt(argument, "dashes in its name", Argument.of(argument.flag, *argument.values))
    return None


class SglangDialect(Dialect):
    options = (
        Option("context", "--context-length", amount),
        Option("sequences", "--max-running-requests", count),
        Option("batched_tokens", "--chunked-prefill-size", _read_chunk_size),
        Option("memory_fraction", "--mem-fraction-static", number),
        Option("kv_cache_tokens", "--max-total-tokens", amount),
        Option("kv_cache_dtype", "--kv-cache-dtype", name),
        Option("block_size", "--page-size", count),
        Option("state_slots", "--max-mamba-cache-size", count),
        Option("state_ratio", "--mamba-full-memory-ratio", number),
        Option("state_dtype", "--mamba-ssm-dtype", name),
        Option("state_strategy", "--mamba-radix-cache-strategy", name),
        Option("state_strategy", "--mamba-scheduler-strategy", name),
        Option("window_ratio", "--swa-full-tokens-ratio", number),
        Option("graph_batch", "--cuda-graph-max-bs-decode", count),
        Option("graph_batch", "--cuda-graph-max-bs", count),
        Option("tensor_parallel", "--tp-size", count),
        Option("pipeline_parallel", "--pp-size", count),
        Option("nodes", "--nnodes", count),
        Option("dtype", "--dtype", name),
        Option("quantization", "--quantization", name),
        Option("load_format", "--load-format", name),
        Option("load_strategy", "--weight-loader-disable-mmap", means="eager"),
        Option("load_options", "--model-loader-extra-config", mapping),
        Option("offload_gib", "--cpu-offload-gb", number),
        Option("offload_tables", "--ple-offload-embedding", means=True),
        Option("offload_tables", "--no-ple-offload-embedding", means=False),
        Option("table_backend", "--ple-offload-backend", name),
        Option("attention_backend", "--attention-backend", name),
        Option("gemm_backend", "--fp4-gemm-backend", name),
        Option("moe_backend", "--moe-runner-backend", name),
        Option("tool_parser", "--tool-call-parser"),
        Option("reasoning_parser", "--reasoning-parser"),
        Option("config_overrides", "--json-model-override-args", mapping),
        Option("text_only", "--language-model-only", means=True),
        Option("eager", "--disable-decode-cuda-graph", means=True),
        Option("eager", "--disable-cuda-graph", means=True),
        Option("prefix_caching", "--disable-radix-cache", means=False),
        Option("window_cache", "--disable-hybrid-swa-memory", means=False),
        Option("trust_remote_code", "--trust-remote-code", means=True),
        Option("runner", "--is-embedding", means="pooling"),
        Option("chat_template", "--chat-template"),
        Option("lora", "--enable-lora", means=True),
        Option("lora_rank", "--max-lora-rank", count),
        Option("lora_slots", "--max-loras-per-batch", count),
        Option("adapters", "--lora-paths", named_path),
    )
    draft_flags = (_ALGORITHM, _MODEL, _STEPS, _TOP_K, _TOKENS, _DSPARK_BLOCK, *_DRAFT_OPTIONS.values())
    secret_flags: ClassVar[Mapping[str, str | None]] = {"--api-key": None, "--admin-api-key": None}

    def launcher(self, install: Install | None) -> tuple[str, ...]:
        # `sglang serve` first looks the model up on the Hub in 0.5.9, and may open a guide in 1.0.
        return str(install.python) if install else "python3", "-m", _MODULE

    def recognise(self, words: Sequence[str]) -> int | None:
        module, length = find_python_module(words) or ("", 0)
        return length if module == _MODULE else super().recognise(words)

    def read(self, words: Sequence[str], env: Mapping[str, str], table: Table, file: Sequence[str] = ()) -> Given:
        given = super().read(words, env, table, file)
        foreign = filter(None, (_find_vllm_spelling(argument, table) for argument in given.arguments))
        return replace(given, misspelt=(*given.misspelt, *foreign))

    def read_draft(self, arguments: list[Argument], misspelt: list[Misspelt]) -> dict[str, Any]:
        given = {argument.flag: argument for argument in arguments}
        if _ALGORITHM not in given:
            return {}
        algorithm, model = given[_ALGORITHM].value.upper(), given[_MODEL].value if _MODEL in given else None
        method = next((ours for ours, theirs in _ALGORITHMS.items() if theirs == algorithm), algorithm.lower())
        method = "mtp" if method == "eagle" and not model else method
        tokens = None
        # The engine's count includes the token that is checked along with the drafted ones.
        for flag, extra in ((_STEPS, 0), (_DSPARK_BLOCK, 0), (_TOKENS, 1)):
            try:
                tokens = max(count(given[flag].value) - extra, 1) if flag in given else tokens
            except ValueError as error:
                misspelt.append(Misspelt(given[flag], str(error)))
        options = {key: given[flag].value or True for key, flag in _DRAFT_OPTIONS.items() if flag in given}
        # With MTP the path is the model's own, unless it is one of Gemma's assistants.
        model = None if method == "mtp" and "assistant" not in (model or "").lower() else model
        return {"speculation": method, "draft_model": model, "draft_tokens": tokens, "draft_options": options or None}

    def spell_draft(self, settings: Settings) -> list[Argument]:
        method, tokens = settings.speculation or "", settings.draft_tokens
        values = {_ALGORITHM: _ALGORITHMS.get(method, method.upper()), _MODEL: settings.draft_model}
        if tokens and method not in ("dflash", "dspark", "ngram"):
            values |= {_STEPS: str(tokens), _TOP_K: "1"}
        if tokens and method == "dspark":  # without it, any count but the draft's own is refused
            values[_DSPARK_BLOCK] = str(tokens)
        if tokens:
            values[_TOKENS] = str(tokens + 1)
        spelled = [Argument.of(flag, value) for flag, value in values.items() if value]
        for key, flag in _DRAFT_OPTIONS.items():
            if value := (settings.draft_options or {}).get(key):
                spelled.append(Argument.of(flag) if value is True else Argument.of(flag, str(value)))
        return spelled

    def spell(self, settings: Settings, table: Table) -> list[Argument]:
        dtype = "fp8_e4m3" if settings.kv_cache_dtype == "fp8" else settings.kv_cache_dtype
        # Later releases have one switch for the graphs of decoding and another for those of prefill.
        prefill = [Argument.of(_NO_PREFILL_GRAPHS)] if settings.eager and _NO_PREFILL_GRAPHS in table.flags else []
        return super().spell(replace(settings, kv_cache_dtype=dtype), table) + prefill

    def command(self, plan: Plan, site: Site) -> Command:
        if plan.settings.speculation == "dspark":
            plan = replace(plan, given=_pair_dspark_counts(plan.given))
        return super().command(plan, site)

    def spell_place(self, plan: Plan, site: Site) -> list[Argument]:
        place = [Argument.of("--model-path", site.model), *super().spell_place(plan, site)[1:]]
        if site.head:
            address = format_url(site.head, _RENDEZVOUS_PORT).removeprefix("http://")
            place += [Argument.of("--node-rank", str(site.rank)), Argument.of("--dist-init-addr", address)]
        return place
