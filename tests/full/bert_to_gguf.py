"""Writes a BERT in float32 as a GGUF file: a reranker if it has a classifier, else an embedder. It needs `gguf`.

bert_to_gguf.py FOLDER FILE
"""

import json
import sys
from pathlib import Path

import gguf
import numpy

folder = Path(sys.argv[1])
config, tokenizer = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer"))
data = (folder / "model.safetensors").read_bytes()
start = 8 + int.from_bytes(data[:8], "little")
tensors = {name.removeprefix("bert."): about for name, about in json.loads(data[8:start]).items()}
is_reranker = "classifier.weight" in tensors

writer = gguf.GGUFWriter(sys.argv[2], "bert")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(config["num_attention_heads"])
writer.add_layer_norm_eps(config["layer_norm_eps"])
writer.add_causal_attention(False)
writer.add_token_type_count(config["type_vocab_size"])
if not is_reranker:
    writer.add_pooling_type(gguf.PoolingType.MEAN)

numbers = tokenizer["model"]["vocab"]
tokens = sorted(numbers, key=numbers.get)
special = {each["content"] for each in tokenizer["added_tokens"]}
writer.add_tokenizer_model("bert")
# llama.cpp marks the start of a word, where BERT marks the rest.
writer.add_token_list([t if t in special else t[2:] if t.startswith("##") else f"\u2581{t}" for t in tokens])
writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
writer.add_bos_token_id(numbers["[CLS]"])
writer.add_eos_token_id(numbers["[SEP]"])
writer.add_sep_token_id(numbers["[SEP]"])
writer.add_unk_token_id(numbers["[UNK]"])
writer.add_pad_token_id(numbers["[PAD]"])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
head = {"pooler.dense": "cls", "classifier": "cls.output"}
for name, about in tensors.items():
    module, _, kind = name.rpartition(".")
    if kind in ("weight", "bias") and (is_reranker or module not in head):
        first, last = about["data_offsets"]
        tensor = numpy.frombuffer(data[start + first : start + last], numpy.float32).reshape(about["shape"])
        writer.add_tensor(f"{head.get(module) or names.get_name(module)}.{kind}", tensor)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
