"""Calls llm-compressor. It runs as a script in that tool's environment, and imports nothing of sparkserve's.

    worker.py calibrate|convert SOURCE_FOLDER WORK_FOLDER

The work folder holds job.json, which `quantize.job` describes, and the build's files go beside it. A result takes
its name only when it is whole, and one that is there is not made again.
"""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]

_TOKENS = 1024  # of a sample, at most
_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|blocks|h)\.(\d+)\.(.+)")
_OTHER_MODELS = re.compile(r"vis(ion|ual)|audio|(^|\.)mtp[._]")
_RENAMED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # by transformers, as it loads


def calibrate(job: Json, work: Path) -> None:
    """Run the samples through the model a layer at a time, and save the scale of each converted layer's input."""
    import torch
    import transformers
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.utils import load_context
    from torch.utils.data import DataLoader

    trust = {"trust_remote_code": job["trust_remote_code"]}
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["source"], **trust)
    loader = getattr(transformers, job["architecture"], transformers.AutoModelForCausalLM)
    with load_context(loader, load_mtp=False):
        model = loader.from_pretrained(job["source"], device_map="disk", offload_folder=work / "offload", **trust)
    names = _match_modules(
        model, [each["module"] for part in job["parts"] for group in part["groups"] for each in group]
    )
    modules = {name: model.get_submodule(loaded) for name, loaded in names.items()}

    def report_layer(layer: int, module: Any, inputs: Any) -> None:
        if inputs and type(inputs[0]) is torch.Tensor and not inputs[0].is_meta:  # the tool first traces the model
            _report_progress(work, layer)

    for name, module in modules.items():
        if ".experts." not in name or ".experts.0." in name:
            module.register_forward_pre_hook(functools.partial(report_layer, _split_name(name)[0]))
    # The weights' own scales come later, a file at a time.
    scheme = preset_name_to_scheme(job["scheme"], ["Linear"]).model_copy(update={"weights": None})
    wanted = set(modules.values())
    others = [name for name, each in model.named_modules() if type(each).__name__ == "Linear" and each not in wanted]
    samples = [_tokenize(tokenizer, text, as_chat=number % 2 == 0) for number, text in enumerate(job["samples"])]
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=DataLoader(samples, batch_size=None),
        recipe=QuantizationModifier(config_groups={"group_0": scheme}, ignore=others),
        pipeline="sequential",
        propagate_error=False,
        trust_remote_code_model=job["trust_remote_code"],
    )
    scales = {name: module.input_global_scale.item() for name, module in modules.items()}
    _publish(work / "scales.json", work, lambda path: path.write_text(json.dumps(scales)))


def _tokenize(tokenizer: Any, text: str, *, as_chat: bool) -> Json:
    """Tokenize a sample. Some are laid out as a chat, since a template's own tokens cause the largest activations."""
    if as_chat := as_chat and bool(tokenizer.chat_template):
        cut = len(text) // 3
        turns = [{"role": "user", "content": text[:cut]}, {"role": "assistant", "content": text[cut:]}]
        text = tokenizer.apply_chat_template(turns, tokenize=False)
    options = {"add_special_tokens": not as_chat, "truncation": True, "max_length": _TOKENS}
    return dict(tokenizer(text, return_tensors="pt", return_token_type_ids=False, **options))


def _match_modules(model: Any, wanted: list[str]) -> dict[str, str]:
    """Return the loaded model's name for each of the checkpoint's, since transformers renames prefixes and blocks."""

    def list_keys(name: str) -> list[tuple[object, ...]]:
        layer, words = _split_name(name)
        return [(layer, *words), (layer, None, *(_RENAMED.get(word, word) for word in words[1:]))]

    loaded: dict[tuple[object, ...], list[str]] = {}
    for name, module in model.named_modules():
        if hasattr(module, "in_features") and _IN_LAYER.search(name) and not _OTHER_MODELS.search(name):
            for key in list_keys(name):
                loaded.setdefault(key, []).append(name)
    found = {name: next((loaded[key] for key in list_keys(name) if key in loaded), []) for name in wanted}
    if lost := [name for name, matches in found.items() if len(matches) != 1]:
        raise LookupError(f"{lost[0]} is no linear layer of the model as transformers loads it")
    return {name: matches[0] for name, matches in found.items()}


def _split_name(name: str) -> tuple[int, list[str]]:
    found = _IN_LAYER.search(name)
    assert found
    return int(found[1]), found[2].split(".")


def convert(job: Json, work: Path) -> None:
    """Write each file of the build that is missing, and the quantization config."""
    import compressed_tensors
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from llmcompressor.entrypoints.model_free.converter import ModelFreePtqConverter

    scheme = preset_name_to_scheme(job["scheme"], ["Linear"])
    scheme.format = job["packing"]
    whole = QuantizationConfig(config_groups={"group_0": scheme}, ignore=job["ignore"])
    declaration = ModelFreePtqConverter(whole).update_config(None).model_dump(mode="json")
    declaration["version"] = compressed_tensors.__version__
    weights_only = scheme.model_copy(update={"input_activations": None})
    converter = ModelFreePtqConverter(QuantizationConfig(config_groups={"group_0": weights_only}))
    scales = json.loads((work / "scales.json").read_text()) if job["samples"] else {}
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        _report_progress(work, done)

    for part in job["parts"]:
        if not (work.parent / part["name"]).exists():
            _convert_part(job, part, converter, scales, work, advance)
    _publish(work / "declaration.json", work, lambda path: path.write_text(json.dumps(declaration)))


def _convert_part(
    job: Json, part: Json, converter: Any, scales: dict[str, float], work: Path, advance: Callable[[int], None]
) -> None:
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    tensors = {}
    with contextlib.ExitStack() as stack:
        names = {file for file, _ in part["copies"]} | {each["file"] for group in part["groups"] for each in group}
        files = {name: stack.enter_context(safe_open(Path(job["source"], name), "pt")) for name in names}
        for file, name in part["copies"]:
            tensors[name] = files[file].get_tensor(name)
            advance(tensors[name].nbytes)
        for group in part["groups"]:
            weights = {each["module"]: _read_matrix(files[each["file"]], each) for each in group}
            # Fused layers are quantized as the one matrix that an engine makes of them, so they share its scale.
            for batch in [weights] if job["shares_scale"] else [{name: each} for name, each in weights.items()]:
                tensors |= _quantize(converter, batch, job["device"])
            if scales:
                scale = min(scales[name] for name in weights)  # the smallest suits the largest input
                tensors |= {f"{name}.input_global_scale": torch.tensor([scale]) for name in weights}
            advance(sum(each.nbytes for each in weights.values()))
        _publish(work.parent / part["name"], work, lambda path: save_file(tensors, path, {"format": "pt"}))


def _read_matrix(file: Any, matrix: Json) -> Any:
    if "expert" not in matrix:
        return file.get_tensor(matrix["tensor"])
    whole, first = file.get_slice(matrix["tensor"])[matrix["expert"]], matrix.get("first_row", 0)
    return (whole.T if matrix.get("transposed") else whole)[first : first + matrix["rows"]]


def _quantize(converter: Any, weights: Json, device: str) -> Json:
    """Quantize matrices as one, and return each one's rows of the result under its own name."""
    import torch

    joined = torch.cat(list(weights.values())).to(device)
    if not joined.isfinite().all():
        raise ValueError(f"the source has NaN or infinite weights in {' or '.join(weights)}")
    rows, found = [len(each) for each in weights.values()], {}
    for key, value in converter.process({"joined.weight": joined}).items():
        is_shared = len(rows) == 1 or value.ndim < 2
        pieces = [value] * len(rows) if is_shared else value.split(rows)
        for name, piece in zip(weights, pieces, strict=True):
            found[name + key.removeprefix("joined")] = piece.to("cpu", copy=True).contiguous()
    return found


def _report_progress(work: Path, count: int) -> None:
    with (work / "progress").open("r+b", buffering=0) as file:  # one write of a fixed width, so never half read
        file.write(b"%20d" % count)


def _publish(path: Path, work: Path, write: Callable[[Path], object]) -> None:
    """Write a file, and give it its name once it is on the disk."""
    partial = work / "partial"
    write(partial)
    partial.chmod((work / "job.json").stat().st_mode)  # safetensors lets only its owner read
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def main(stage: str, source: str, folder: str) -> None:
    work = Path(folder)
    try:
        job = json.loads((work / "job.json").read_bytes()) | {"source": source}
        {"calibrate": calibrate, "convert": convert}[stage](job, work)
    except Exception as error:
        with contextlib.suppress(OSError):
            (work / "failure").write_text(f"{type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
