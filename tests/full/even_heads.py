"""even_heads.py SOURCE TARGET: the test model with one more group of heads, all zeros, so that it splits two ways.

Its answers are the same. Run it with an interpreter that has torch.
"""

import json
import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

source, target = map(Path, sys.argv[1:])
shutil.copytree(source, target)
config = json.loads((target / "config.json").read_text())
heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
width, extra = config["hidden_size"] // heads, heads // groups
config |= {"head_dim": width, "num_attention_heads": heads + extra, "num_key_value_heads": groups + 1}
(target / "config.json").write_text(json.dumps(config))

rows = {"q_proj": extra * width, "k_proj": width, "v_proj": width}
tensors = load_file(source / "model.safetensors")
for name, tensor in tensors.items():
    if (part := name.split(".")[-2]) in rows:
        tensors[name] = pad(tensor, (0, 0, 0, rows[part]))
    elif part == "o_proj":
        tensors[name] = pad(tensor, (0, extra * width))
save_file(tensors, target / "model.safetensors", {"format": "pt"})
