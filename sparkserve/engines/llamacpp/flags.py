"""Reads and spells the command line of llama-server."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from sparkserve.core.command import Command, Site
from sparkserve.core.plan import Plan
from sparkserve.core.release import Install
from sparkserve.core.settings import Argument, Given, Misspelt, Settings
from sparkserve.core.table import Table
from sparkserve.engines.dialect import Dialect
from sparkserve.engines.llamacpp import values
from sparkserve.engines.llamacpp.traits import VARIABLE_PREFIX
from sparkserve.engines.options import Option, count

_USUAL_BATCH = 2048
_FLAG = re.compile(r"--?[A-Za-z]")
_SLOT_LIMIT = "--kv-unified-per-slot"  # without it, one request may fill a shared pool
_DRAFT_TYPES = {"draft_model": "draft-simple", "ngram": "ngram-mod"}  # any other method is draft-METHOD
_DRAFT_TOKENS = ("--spec-draft-n-max", "--draft-max", "--draft-n")
# What every start gets, where the release has one of the spellings and the user gave no flag on the matter.
_STANDARD = (
    (("--no-ui",), ("--no-webui",)),
    (("--no-slots",),),
    (("--cors-origins", "localhost"),),
    (("--metrics",),),
)
_NO_GPU = (("--device", "none"),)  # else a build with Vulkan takes a GPU whose memory the plan does not know


class LlamaDialect(Dialect):
    options = (
        Option("context", "--ctx-size", count),  # only spelled: the flag sizes the pool of all the slots
        Option("kv_cache_tokens", "--ctx-size", values.read_whole),
        Option("sequences", "--parallel", values.read_count_or_auto),
        Option("shared_kv", "--kv-unified", means=True),
        Option("shared_kv", "--no-kv-unified", means=False),
        Option("batched_tokens", "--ubatch-size", count),
        Option("kv_cache_dtype", "--cache-type-k"),
        Option("value_cache_dtype", "--cache-type-v"),
        Option("window_cache", "--swa-full", means=False),
        Option("prompt_cache_mib", "--cache-ram", values.read_cache_limit),
        Option("checkpoints", "--swa-checkpoints", values.read_whole),
        Option("checkpoints", "--ctx-checkpoints", values.read_whole),
        Option("gpu_layers", "--n-gpu-layers", values.read_layers),
        Option("cpu_expert_layers", "--n-cpu-moe", values.read_whole),
        Option("cpu_expert_layers", "--cpu-moe", means=values.ALL_LAYERS),
        Option("pipeline_parallel", "--tensor-split", count),  # only spelled, as equal parts
        Option("layer_split", "--tensor-split", values.read_split),
        Option("tensor_places", "--override-tensor", values.read_places),
        Option("config_overrides", "--override-kv", values.read_overrides),
        Option("kv_on_gpu", "--kv-offload", means=True),
        Option("kv_on_gpu", "--no-kv-offload", means=False),
        Option("auto_fit", "--fit", values.read_switch),
        Option("flash_attention", "--flash-attn", values.read_switch),
        Option("load_strategy", "--load-mode"),
        Option("load_strategy", "--direct-io", means="dio"),
        Option("load_strategy", "--no-mmap", means="none"),
        Option("load_strategy", "--mmap", means="mmap"),
        Option("threads", "--threads", values.read_count_or_auto),
        Option("projector", "--mmproj"),
        Option("text_only", "--no-mmproj-auto", means=True),
        Option("text_only", "--no-mmproj", means=True),
        Option("runner", "--embeddings", means="pooling"),
        Option("runner", "--reranking", means="rerank"),
        Option("pooling_type", "--pooling"),
        Option("chat_template", "--chat-template-file"),
        Option("chat_template", "--chat-template"),
    )
    draft_flags = ("--model-draft", "--spec-type", *_DRAFT_TOKENS)
    secret_flags = MappingProxyType({"--api-key": "LLAMA_API_KEY", "--hf-token": "HF_TOKEN"})

    def launcher(self, install: Install | None) -> tuple[str, ...]:
        return (str(install.executable) if install else self.program,)

    def recognise(self, words: Sequence[str]) -> int | None:
        return 1 if words and words[0].rpartition("/")[2] == self.program else None

    def split_arguments(self, words: Sequence[str], table: Table) -> list[Argument]:
        """Group words by flag. A known flag takes the next word whatever it is, and another takes all but flags."""
        arguments, position = [], 0
        while position < len(words):
            word, end = words[position], position + 1
            if not _FLAG.match(word):
                arguments.append(Argument("", (word,), (word,)))
                position = end
                continue
            spelling, equals, inline = word.partition("=")
            name = _name_flag(spelling, table)
            takes = "nothing" if equals else table.flags[name].takes if name in table.flags else "many"
            end += takes == "one"
            while takes == "many" and end < len(words) and not _FLAG.match(words[end]):
                end += 1
            typed = tuple(words[position:end])
            arguments.append(Argument(name, (inline,) if equals else typed[1:], typed))
            position = end
        return arguments

    def read(self, words: Sequence[str], env: Mapping[str, str], table: Table, file: Sequence[str] = ()) -> Given:
        """Parse flags, after the variables that stand for flags. llama-server has no config file."""
        given = super().read(words, env, table, list(_spell_variables(env, table)))
        settings, misspelt = given.settings, list(given.misspelt)
        for argument in given.arguments:
            if argument.words and "=" in argument.words[0] and argument.flag in table.flags:
                apart = replace(argument, words=(argument.words[0].partition("=")[0], *argument.values))
                misspelt.append(Misspelt(argument, "a space before its value, in place of =", apart))
        if settings.tensor_places:
            settings = replace(settings, tensor_places=_join_repeats(given, "--override-tensor"))
        if settings.config_overrides and not misspelt:
            settings = replace(settings, config_overrides=values.read_overrides(_join_repeats(given, "--override-kv")))
        if given.value("--device") == "none":
            settings = replace(settings, gpu_layers=0)
        if given.value("--reranking") is not None:
            settings = replace(settings, runner="rerank")
        gpus = len(values.list_shares(settings.layer_split)) or None
        gpus = 1 if given.value("--split-mode") == "none" else gpus
        return replace(given, settings=replace(settings, pipeline_parallel=gpus), misspelt=tuple(misspelt))

    def read_draft(self, arguments: list[Argument], misspelt: list[Misspelt]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for argument in arguments:
            if argument.flag == "--model-draft":
                found = {"speculation": "draft_model", **found, "draft_model": argument.value}
            elif argument.flag in _DRAFT_TOKENS and argument.value.isascii() and argument.value.isdigit():
                found["draft_tokens"] = int(argument.value[:9])
            elif argument.flag in _DRAFT_TOKENS:
                misspelt.append(Misspelt(argument, "a whole number"))
            elif types := sorted(set(argument.value.split(",")) - {"none"}):  # one with weights comes first
                methods = {name: method for method, name in _DRAFT_TYPES.items()}
                usual = "ngram" if types[0].startswith("ngram") else types[0].removeprefix("draft-")
                found["speculation"] = methods.get(types[0], usual)
        return found

    def spell(self, settings: Settings, table: Table) -> list[Argument]:
        gpus = settings.pipeline_parallel or 1
        plain = replace(
            settings,
            context=None if settings.kv_cache_tokens else settings.context,
            pipeline_parallel=None,
            layer_split=settings.layer_split or (",".join("1" * gpus) if gpus > 1 else None),
            speculation=None,
        )
        arguments = [_separate(each) for each in super().spell(plain, table)]
        if settings.shared_kv and _SLOT_LIMIT in table.flags and settings.context and settings.kv_cache_tokens:
            arguments.append(Argument.of(_SLOT_LIMIT, str(settings.context)))
        if (settings.batched_tokens or 0) > _USUAL_BATCH:  # which would cap it
            arguments.append(Argument.of("--batch-size", str(settings.batched_tokens)))
        return arguments + (_spell_draft(settings, table) if settings.speculation else [])

    def spell_place(self, plan: Plan, site: Site) -> list[Argument]:
        flags, table = self.traits.flags, plan.facts.release.table
        place = [
            Argument("", (site.model,), ("--model", site.model)),
            _separate(Argument.of(flags.served_name, site.served_name)),
            Argument.of(flags.host, site.host),
            Argument.of(flags.port, str(site.port)),
        ]
        for spellings in (*_STANDARD, *([] if plan.facts.machine.gpus else [_NO_GPU])):
            known = [Argument.of(*words) for words in spellings if words[0] in table.flags]
            names = {name for each in known for name in (each.flag, table.flags[each.flag].negates) if name}
            if names.isdisjoint(each.flag for each in plan.given.arguments):
                place += known[:1]
        return place

    def command(self, plan: Plan, site: Site) -> Command:
        # A typed `auto` leaves the choice to the plan, since llama.cpp's own fitting is off.
        planned = plan.settings.chosen().keys() - plan.given.settings.chosen().keys()
        is_auto = {"--parallel": "sequences" in planned, "--n-gpu-layers": "gpu_layers" in planned}
        typed = tuple(each for each in plan.given.arguments if not is_auto.get(each.flag))
        settings, snapshot = plan.settings, plan.facts.checkpoint.snapshot
        if "projector" in planned and snapshot.projector and site.model.endswith(snapshot.gguf_parts[0]):
            settings = replace(settings, projector=site.model.removesuffix(snapshot.gguf_parts[0]) + snapshot.projector)
        return super().command(replace(plan, settings=settings, given=replace(plan.given, arguments=typed)), site)


def _name_flag(spelling: str, table: Table) -> str:
    spelling = spelling.replace("_", "-") if spelling.startswith("--") else spelling
    return next(iter(table.matches(spelling)), spelling)


def _join_repeats(given: Given, flag: str) -> str:
    """Return the whole value of a flag whose repeats add up."""
    return ",".join(each.value for each in given.arguments if each.flag == flag)


def _separate(argument: Argument) -> Argument:
    """Return an argument with its value as a word of its own, since llama-server takes no --flag=value."""
    return replace(argument, words=(argument.flag, *argument.values))


def _spell_variables(env: Mapping[str, str], table: Table) -> Iterator[str]:
    """Yield the flags that variables stand for. A switch's is off for a false value, or with NO_ in its name."""
    if not any(name.startswith(VARIABLE_PREFIX) for name in env):
        return
    opposites = {flag.negates: name for name, flag in table.flags.items() if flag.negates}
    for name, flag in table.flags.items():
        value = env.get(flag.variable) if flag.variable.startswith(VARIABLE_PREFIX) else None
        if name in opposites and flag.variable.replace(VARIABLE_PREFIX, f"{VARIABLE_PREFIX}NO_") in env:
            yield opposites[name]
        elif value is not None and flag.takes != "nothing":
            yield from (name, value)
        elif value in values.TRUE:
            yield name
        elif value is not None and name in opposites:
            yield opposites[name]


def _spell_draft(settings: Settings, table: Table) -> list[Argument]:
    method, arguments = settings.speculation or "", []
    name = _DRAFT_TYPES.get(method, f"draft-{method}")
    if name in table.speculative_methods or not table.flags:
        arguments.append(Argument.of("--spec-type", name))
    elif method != "draft_model":  # for which an older release needs only the file
        return []
    if settings.draft_model or not arguments:
        arguments.append(Argument.of("--model-draft", settings.draft_model or ""))
    if settings.draft_tokens and (flag := next((each for each in _DRAFT_TOKENS if each in table.flags), None)):
        arguments.append(Argument.of(flag, str(settings.draft_tokens)))
    return arguments
