"""Reads what a typed llama-server command serves, and whether it is a build that sparkserve can plan for."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType

from sparkserve.core.launch_rules import ImageStart, LaunchRules, Obstacle, RoutedModel
from sparkserve.core.settings import Argument
from sparkserve.core.table import Table
from sparkserve.engines.llamacpp.image_names import SERVER

_USUAL_QUANTS = ("Q4_K_M", "Q8_0")  # what -hf looks for, with no tag
_NOT_A_MODEL = re.compile(r"(?:mmproj|imatrix|mtp-|eagle3-|dflash-|dspark-)[^/]*$|-(?!00001)\d{5}-of-\d{5}\.gguf$")
_OWN_IMAGE = re.compile(r"(?:.*/)?(?:ggml-org|ggerganov)/llama\.cpp:(server|full|light)\b.*")
_FORK_NAME = re.compile(r"(?i)(?<![a-z])(?:ik[_-]?llama|ikawrakow|turboquant|beellama|prismml)")
_FORK_WORD = re.compile(
    r"-(?:fmoe|no-fmoe|mla|amb|rtr|ser|muge|ger|gr|khad|smgs|mqkv)|--(?:fused-moe|mla-use|run-time-repack|merge-qkv)"
)
_FORK_VALUES = {"--split-mode": "graph|attn", "--cache-type-k": r"turbo\d|q6_0", "--cache-type-v": r"turbo\d|q6_0"}
# For each backend, a pattern for the program or its container, for a device, and for a variable.
_BACKENDS = {
    "Vulkan": (r"vulkan|radv", r"Vulkan\d", r"GGML_VK_\w+|VK_ICD_FILENAMES|AMD_VULKAN_ICD|RADV_\w+"),
    "ROCm": (r"rocm|\bhip\b|gfx\d{3}|^/dev/kfd", r"ROCm\d", r"(?:HIP|ROCR|HSA|ROCBLAS)_\w+"),
    "SYCL": (r"sycl|ipex|-intel\b", r"SYCL\d", r"ONEAPI_\w+|ZES_\w+|GGML_SYCL_\w+"),
    "Metal": (r"^/opt/homebrew/|^/Users/|\bmetal\b|macos", r"Metal|MTL\d", r"GGML_METAL_\w+"),
    "another maker's GPU": (r"^/dev/dri|-(?:musa|cann|openvino)\b", r"(?:MUSA|CANN|OPENVINO)\d", r"ASCEND_\w+"),
}
_DEVICE_FLAGS = ("--device", "--device-draft", "--override-tensor")
_DOWNLOAD_FLAGS = ("--hf-repo-draft", "--hf-repo-v", "--mmproj-url")
_TAKES_PATH = re.compile(r"--(?:(?!hf-).*-(?:file|path)|path|mmproj|model-(?:draft|vocoder)|lookup-cache-\w+)")
_TAKES_PATHS = re.compile(r"--(?:lora|control-vector)(?:-scaled)?")  # as in a.gguf:0.5,b.gguf:1
_AS_COMMAND = "To serve it as it is: sparkserve add NAME --command -- COMMAND"


class LlamaLaunches(LaunchRules):
    refused_flags = MappingProxyType(
        {"--api-key-file": "which holds secrets", "--api-prefix": "since sparkserve serves at the root"}
    )

    def find_model(self, arguments: Sequence[Argument]) -> str | None:
        given = _list_values(arguments)
        if not given.get("--hf-repo"):
            path = given.get("--model")
            return f"./{path}" if path and re.match(r"\w", path) else path or None
        repo, tag, file = _split_repo(given)
        return f"{repo}:{file.removesuffix('.gguf') or tag}".removesuffix(":")

    def match_files(self, arguments: Sequence[Argument], paths: Sequence[str]) -> list[str]:
        _, tag, file = _split_repo(_list_values(arguments))
        if file:
            return [path for path in paths if path == file]
        models = [path for path in sorted(paths) if path.endswith(".gguf") and not _NOT_A_MODEL.search(path)]
        for quant in [tag] if tag else _USUAL_QUANTS:
            if found := [path for path in models if re.search(f"{re.escape(quant)}[.-]", path, re.IGNORECASE)]:
                return found
        return [] if tag else models

    def split_paths(self, argument: Argument) -> list[str]:
        if _TAKES_PATHS.fullmatch(argument.flag):
            return re.split(r"((?::-?[\d.]+)?,|:-?[\d.]+$)", argument.value)
        return [argument.value] if _TAKES_PATH.fullmatch(argument.flag) else []

    def list_downloads(self, arguments: Sequence[Argument]) -> list[str]:
        return [flag for flag in _list_values(arguments) if flag in _DOWNLOAD_FLAGS]

    def loads_projector(self, arguments: Sequence[Argument]) -> bool:
        return not _list_values(arguments).keys().isdisjoint({"--hf-repo", "--mmproj", "--mmproj-url"})

    def list_obstacles(
        self, places: Sequence[str], arguments: Sequence[Argument], env: Mapping[str, str]
    ) -> Iterator[Obstacle]:
        given = _list_values(arguments)
        if not self.find_model(arguments):
            yield from _list_other_sources(given)
        if sign := next(_list_fork_signs(places, arguments), None):
            yield Obstacle(f"it runs a fork of llama.cpp, as {sign} shows", _AS_COMMAND)
        for backend, sign in _list_backend_signs(places, given, env):
            yield Obstacle(f"it runs a build for {backend}, as {sign} shows", _AS_COMMAND, can_be_judged=True)
        if "--rpc" in given:
            yield Obstacle("it spreads the model over other machines with --rpc", _AS_COMMAND)

    def start_image(self, image: str, command: Sequence[str]) -> ImageStart | None:
        if not (match := _OWN_IMAGE.fullmatch(image)):
            return None
        if match[1] == "server":
            return ImageStart((SERVER, *command), "/app", "0.0.0.0")
        is_server = match[1] == "full" and tuple(command[:1]) in (("--server",), ("-s",))
        return ImageStart((SERVER, *command[1:]) if is_server else (), "/app", "")

    def list_routed(
        self, arguments: Sequence[Argument], table: Table, read_file: Callable[[str], str | None]
    ) -> list[RoutedModel]:
        given = _list_values(arguments)
        if self.find_model(arguments) or "--models-dir" in given or not given.get("--models-preset"):
            return []
        from sparkserve.engines.llamacpp import presets

        return presets.list_models(read_file(given["--models-preset"]) or "", arguments, table)


def _list_values(arguments: Sequence[Argument]) -> dict[str, str]:
    return {argument.flag: argument.value for argument in arguments}


def _split_repo(given: Mapping[str, str]) -> tuple[str, str, str]:
    """Return the repo of -hf, its tag, and the file that outranks the tag. Beside -hf, -m names a file in the repo."""
    repo, _, tag = given["--hf-repo"].partition(":")
    return repo, "" if tag == "latest" else tag, given.get("--hf-file") or given.get("--model") or ""


def _list_other_sources(given: Mapping[str, str]) -> Iterator[Obstacle]:
    for flag in given:
        if flag in ("--models-dir", "--models-preset"):
            fix = "Add each model with `sparkserve add`, or the router with: sparkserve add NAME --url URL --all-models"
            yield Obstacle(f"it is a router, whose {flag} does not show every model here", fix, is_one_model=False)
        elif flag in ("--model-url", "--docker-repo") or re.fullmatch(
            r"--(fim|gpt|embd|vision)-.*(default|spec)", flag
        ):
            yield Obstacle(f"its model comes from {flag}", "Download the model, and name its file with -m.")


def _list_fork_signs(places: Sequence[str], arguments: Sequence[Argument]) -> Iterator[str]:
    yield from filter(_FORK_NAME.search, places)
    for argument in arguments:
        if _FORK_WORD.fullmatch(argument.flag):
            yield argument.flag
        elif argument.flag in _FORK_VALUES and re.fullmatch(_FORK_VALUES[argument.flag], argument.value):
            yield f"{argument.flag} {argument.value}"


def _list_backend_signs(
    places: Sequence[str], given: Mapping[str, str], env: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    devices = " ".join(given.get(flag, "") for flag in _DEVICE_FLAGS)
    for backend, (place, device, variable) in _BACKENDS.items():
        signs = [each for each in places if re.search(place, each, re.IGNORECASE)]
        signs += [*re.findall(device, devices), *(name for name in env if re.fullmatch(variable, name))]
        if signs:
            yield backend, signs[0]
