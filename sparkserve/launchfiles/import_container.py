"""Works out which of a container's options and mounts an imported entry keeps, and which it loses."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sparkserve.core.machine import VISIBLE
from sparkserve.engines import middleware
from sparkserve.launchfiles.shell.invocation import Call, is_volume_name

_RUNTIME_VISIBLE = "NVIDIA_VISIBLE_DEVICES"
_CDI_GPU = "nvidia.com/gpu="
_INDICES = re.compile(r"[0-9]{1,3}(,[0-9]{1,3})*")
# Options that are no loss: they are imported, or sparkserve's own container does the same.
_USUAL_OPTIONS = re.compile(
    r"-[dit]+|--(rm|name|gpus|runtime|ipc|shm-size|init|env|env-file|volume|mount|publish|entrypoint|detach|interactive"
    r"|tty|stop-timeout|replace|workdir)"
)


def carry_gpus(call: Call) -> tuple[dict[str, str], list[str]]:
    """Return the container's variables with its GPUs as CUDA_VISIBLE_DEVICES, and any choice of GPUs that is lost."""
    if not call.container:
        return dict(call.env), []
    options, env = call.container.options, dict(call.env)
    devices = [value.removeprefix(_CDI_GPU) for _, value in options if value.startswith(_CDI_GPU)]
    named = env.pop(_RUNTIME_VISIBLE, "all")
    choice = dict(options).get("--gpus", "").strip("\"'") or f"device={','.join(devices) or named}"
    if choice in ("all", "device=all", "count=all", "-1"):
        return env, []
    listed, inner = choice.removeprefix("device="), env.pop(VISIBLE, None)
    if listed == choice or not _INDICES.fullmatch(listed):
        return env, [f"the choice of GPUs, --gpus {choice} (set {VISIBLE} in env)"]
    indices = listed.split(",")
    if inner and _INDICES.fullmatch(inner):  # it counts among the GPUs that the container was given
        indices = [indices[n] for n in map(int, inner.split(",")) if n < len(indices)] or indices
    return env | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", VISIBLE: ",".join(indices)}, []


def list_losses(call: Call, model: str, args: Sequence[str]) -> Iterator[str]:
    """Yield the options, mounts and files of the container that an entry with this model and these flags lacks."""
    if not (container := call.container):
        return
    is_mounted = any(Path(model).is_relative_to(outside) for outside in container.mounts.values())
    if model.startswith("/") and not is_mounted and not os.path.exists(model):
        kind = "file" if model.endswith(".gguf") else "folder"
        yield f"the {kind} {model}, which is inside the container (set model)"
    for name, value in container.options:
        if name == "--apply-mod":
            yield f"the container patch {value}"
        elif not (
            _USUAL_OPTIONS.fullmatch(name) or value.startswith(_CDI_GPU) or (name, value) == ("--network", "host")
        ):
            yield f"the container option {name}"
    for inside, outside in container.mounts.items():
        is_carried = not is_volume_name(outside) and any(outside.strip(".") in word for word in (model, *args))
        is_own_cache = outside.startswith(("~/.cache", f"{Path.home()}/.cache", "sparkserve-cache-"))
        if not (is_carried or is_own_cache or "models--" in inside or middleware.is_folder(inside)):
            yield f"the mount of {outside} at {inside}"
