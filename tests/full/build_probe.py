"""Run by llm-compressor's Python, for the tests of `quantize`. It makes small real models, and loads builds.

build_probe.py make TOKENIZER_FOLDER FOLDER...    each is named hybrid or mixtral
build_probe.py ask FOLDER...
build_probe.py compare SOURCE BUILD...
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

WIDTHS = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 49152}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def configure(kind):
    if kind == "mixtral":  # transformers renames its experts as it loads
        return transformers.MixtralConfig(**WIDTHS, num_hidden_layers=12, intermediate_size=512, num_local_experts=4)
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    text = WIDTHS | EXPERTS | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "linear_key_head_dim": 32}
    text |= {"linear_value_head_dim": 32, "shared_expert_intermediate_size": 128, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
    return transformers.Qwen3_5MoeConfig(text_config=text | {"mtp_num_hidden_layers": 1}, vision_config=vision)


def make_one(kind, folder, tokenizer):
    """Save a model with random weights. The hybrid is laid out as Qwen3.5's uploads are: stacked experts, and MTP."""
    torch.manual_seed(0)
    maker = transformers.AutoModelForCausalLM if kind == "mixtral" else transformers.AutoModelForImageTextToText
    model = maker.from_config(configure(kind), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2MB" if kind == "mixtral" else "1GB")
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    if kind == "hybrid":
        tensors, last = dict(model.state_dict()), "model.language_model.layers.1."
        tensors |= {name.replace(last, "mtp.layers.0."): each.clone() for name, each in tensors.items() if last in name}
        tensors["mtp.fc.weight"] = torch.randn(128, 256, dtype=torch.bfloat16)
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{name}.weight"] = torch.ones(128, dtype=torch.bfloat16)
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def make(tokenizer, *folders):
    for folder in folders:
        make_one(Path(folder).name, folder, tokenizer)


def load(folder):
    loader = getattr(transformers, json.loads(Path(folder, "config.json").read_text())["architectures"][0])
    is_build = "quantization_config" in Path(folder, "config.json").read_text()
    options = {"quantization_config": transformers.CompressedTensorsConfig(run_compressed=False)} if is_build else {}
    model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"], report
    return model


def ask(*folders):
    """Return each build's answer, as transformers and compressed-tensors load it."""
    answers = []
    for folder in folders:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        tokens = load(folder).generate(**prompt, max_new_tokens=9, do_sample=False)
        answers.append(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]))
    return answers


def read_all(folder):
    return {name: each for path in Path(folder).glob("*.safetensors") for name, each in load_file(path).items()}


def restore(tensors, module):
    """Compute a layer's weights from the format's definition, with none of the tool's code."""
    scale = tensors[f"{module}.weight_scale"].float()
    if (packed := tensors.get(f"{module}.weight_packed")) is not None:
        values = FP4[torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()]
        return values * (scale / tensors[f"{module}.weight_global_scale"]).repeat_interleave(16, 1)
    values = tensors[f"{module}.weight"].float()
    if len(scale) < len(values):
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(values)]
    return values * scale


def find_original(tensors, module):
    if f"{module}.weight" in tensors:
        return tensors[f"{module}.weight"]
    parent, expert, leaf = module.rsplit(".", 2)
    gate_up, down = (tensors[f"{parent}.{name}"][int(expert)] for name in ("gate_up_proj", "down_proj"))
    if len(down) != WIDTHS["hidden_size"]:
        gate_up, down = gate_up.T, down.T
    return dict(zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True))[leaf]


def compare(source, *builds):
    """Return for each build every converted layer's relative error, its single scales, and the tensors unchanged."""
    before, found = read_all(source), []
    for after in map(read_all, builds):
        modules = [name.removesuffix(".weight_scale") for name in after if name.endswith(".weight_scale")]
        pairs = {module: (restore(after, module), find_original(before, module).float()) for module in modules}
        same = (name for name in before.keys() & after.keys() if before[name].dtype == after[name].dtype)
        found.append(
            {
                "errors": {module: ((new - old).norm() / old.norm()).item() for module, (new, old) in pairs.items()},
                "scales": {name: each.item() for name, each in after.items() if name.endswith("_global_scale")},
                "unchanged": [name for name in same if torch.equal(before[name], after[name])],
                "source": list(before),
            }
        )
    return found


if __name__ == "__main__":
    print(json.dumps({"make": make, "ask": ask, "compare": compare}[sys.argv[1]](*sys.argv[2:])))
