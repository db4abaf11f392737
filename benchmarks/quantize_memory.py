"""Checks that `quantize` takes no more memory for a model with ten times the files. Exits 1 on a miss.

    python benchmarks/quantize_memory.py --tokenizer FOLDER [--tool-path ENVIRONMENT] [--formats fp8,nvfp4]

Each model is a Llama with random weights and one layer a file, with the tokenizer of the model in FOLDER. The figure is
the sum over all the build's processes of the memory that the kernel cannot take back, read 50 times a second.
"""

import argparse
import contextlib
import json
import math
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
from scratch import open_scratch

from sparkserve.engines.installed import compressor

MOST_GROWTH = 1.1
HIDDEN, WIDTH = 768, 2048
SMALL_EXPONENT = bytes(byte & 0x80 | 0x3C for byte in range(256))  # for a bfloat16's high byte: about 0.02, signed


def write_shard(path, shapes):
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, offset + 2 * math.prod(shape)]}
        offset += 2 * math.prod(shape)
    payload, text = bytearray(random.Random(path.name).randbytes(offset)), json.dumps(header).encode()
    payload[1::2] = payload[1::2].translate(SMALL_EXPONENT)
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + payload)


def write_model(folder, layers, tokenizer):
    shutil.copytree(tokenizer, folder, ignore=shutil.ignore_patterns("*.safetensors*", "onnx"))
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    config |= {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_attention_heads": 12}
    config |= {"num_hidden_layers": layers, "max_position_embeddings": 2048, "tie_word_embeddings": True}
    config["vocab_size"] = json.loads((folder / "config.json").read_text())["vocab_size"]
    (folder / "config.json").write_text(json.dumps(config))
    layer = {f"self_attn.{name}_proj": [HIDDEN, HIDDEN] for name in "qkvo"}
    layer |= {"mlp.gate_proj": [WIDTH, HIDDEN], "mlp.up_proj": [WIDTH, HIDDEN], "mlp.down_proj": [HIDDEN, WIDTH]}
    layer |= {"input_layernorm": [HIDDEN], "post_attention_layernorm": [HIDDEN]}
    places = {}
    for number in range(layers):
        shapes = {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
        if not number:
            shapes |= {"model.embed_tokens.weight": [config["vocab_size"], HIDDEN], "model.norm.weight": [HIDDEN]}
        write_shard(path := folder / f"model-{number + 1:05}-of-{layers:05}.safetensors", shapes)
        places |= dict.fromkeys(shapes, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def measure_peak(*words):
    """Run sparkserve, and return its processes' peak in MiB."""
    process, peak = psutil.Popen([sys.executable, "-m", "sparkserve", *map(str, words)], stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            usage = [each.memory_info() for each in (process, *process.children(recursive=True))]
            peak = max(peak, sum(each.rss - each.shared for each in usage))
        time.sleep(0.02)
    if process.returncode:
        sys.exit("The build failed.")
    return peak / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", type=Path, required=True)
    parser.add_argument("--tool-path", default=compressor.locate_own(), help="default: sparkserve's own install")
    parser.add_argument("--formats", default="fp8,nvfp4a16,nvfp4", help="default: %(default)s")
    parser.add_argument("--files", type=int, default=2, help="of the smaller model; default: %(default)s")
    given, missed = parser.parse_args(), False
    with open_scratch() as scratch:
        counts = given.files, 10 * given.files
        models = [write_model(scratch / f"layers-{count}", count, given.tokenizer) for count in counts]
        for name in given.formats.split(","):
            words = ("--format", name, "--tool-path", given.tool_path)
            few, many = (measure_peak("quantize", each, "-o", f"{each}-{name}", *words) for each in models)
            missed |= (is_miss := many > MOST_GROWTH * few)
            figures = f"{few:,.0f} MiB for {counts[0]} files, {many:,.0f} MiB for {counts[1]}"
            print(f"{'MISS' if is_miss else 'ok  '}  {name}: {figures}", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
