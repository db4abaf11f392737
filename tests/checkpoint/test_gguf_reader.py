"""Reading a GGUF model from its headers."""

import random
import struct

import pytest

from sparkserve.catalog import profiles
from sparkserve.checkpoint import files, read
from sparkserve.checkpoint.gguf import header
from sparkserve.core.checkpoint import File, Snapshot
from sparkserve.core.errors import InputError
from support import checkpoints
from support.gguf_files import SHAPES, encode_header, make_tokenizer, write_gguf, write_model, write_projector

NO_TEMPLATE = {"tokenizer.chat_template": None}  # which spares a process


def read_model(path):
    return read.read_checkpoint(files.read_folder(path), profiles.load_rulebook().config_defaults)


def read_custom(folder, architecture, keys, modules=("attn_output",), layers=6, others=()):
    """Read a small model of any architecture, with these modules in each layer, or those that a function gives."""
    keys = {"block_count": layers, "embedding_length": 256, "context_length": 4096, "attention.head_count": 4} | keys
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": each for key, each in keys.items()}
    names = [f"blk.{n}.{name}" for n in range(layers) for name in (modules(n) if callable(modules) else modules)]
    tensors = [(f"{name}.weight", "F32", (8,)) for name in (*names, *others)]
    return read_model(write_gguf(folder / "m.gguf", metadata, tensors))


@pytest.mark.parametrize(
    ("shape", "kinds", "weights", "caches"),
    [  # in MiB, as llama-fit-params b9222 gives them for one sequence of 32,768 tokens
        ("qwen3-8b", ("full-attention",), 4993, 4608),
        ("qwen3-30b-a3b", ("full-attention", "moe"), 18873, 3072),
        ("gemma-3-27b", ("full-attention", "sliding-window"), 16255, 3184),
        ("gpt-oss-120b", ("full-attention", "sliding-window", "moe"), 60235, 1179),
        ("deepseek-v3", ("mla", "moe"), 414689, 2196),
        ("qwen3-next-80b", ("full-attention", "linear-attention", "moe"), 49335, 843),
        ("nemotron-nano-9b", ("full-attention", "mamba2"), 8378, 650),
    ],
)
def test_weights_and_caches_are_those_of_llama_cpp(tmp_path, shape, kinds, weights, caches):
    found = read_model(write_model(tmp_path / "m.gguf", shape, NO_TEMPLATE))
    cells = {None: 32768, 1024: 1536, 128: 768}  # a window and a batch of 512, rounded up to 256
    kv = sum(each.layers * each.token_bytes(2) * cells[each.window] for each in found.shape.attention)
    state = state.layers * state.slot_bytes("float32", 1) if (state := found.shape.state) else 0
    assert (found.layer_kinds, found.weights.language >> 20, (kv + state) >> 20) == (kinds, weights, caches)
    assert not found.shape.doubts


WINDOW = {"attention.sliding_window": 512}
GEMMA4 = WINDOW | {"attention.sliding_window_pattern": [True, True, False] * 2, "attention.shared_kv_layers": 2}
GEMMA4 |= {"attention.key_length_swa": 32, "attention.value_length_swa": 32}


@pytest.mark.parametrize(
    ("architecture", "keys", "caches"),
    [  # the layers, heads, width and window of each
        ("llama", WINDOW, [((0, 1, 2, 3, 4, 5), 4, 128, None)]),
        ("gemma2", {}, [((1, 3, 5), 4, 128, None), ((0, 2, 4), 4, 128, 4096)]),
        ("smallthinker", WINDOW, [((0, 4), 4, 128, None), ((1, 2, 3, 5), 4, 128, 4096)]),
        ("exaone4", WINDOW, [((0, 1, 2, 3, 4, 5), 4, 128, None)]),
        ("llama4", {"attention.sliding_window": 0}, [((0, 1, 2, 3, 4, 5), 4, 128, None)]),
        ("gemma4", GEMMA4, [((2,), 4, 128, None), ((0, 1, 3), 4, 64, 512)]),
        ("deci", {"attention.head_count_kv": [2, 0, 1, 2, 0, 0]}, [((0, 3), 2, 128, None), ((2,), 1, 128, None)]),
        ("nanbeige", {"num_loops": 2}, [((0, 1, 2, 3, 4, 5) * 2, 4, 128, None)]),
    ],
)
def test_each_layer_keeps_what_its_architecture_gives_it(tmp_path, architecture, keys, caches):
    shape = read_custom(tmp_path, architecture, keys).shape
    assert [(each.numbers, each.kv_heads, each.head_width, each.window) for each in shape.attention] == caches


def test_an_unknown_architecture_is_given_no_saving(tmp_path):
    found = read_custom(tmp_path, "gemma9", GEMMA4, lambda n: ["ssm_a" if n == 0 else "attn_output"])
    assert [(each.layers, each.window) for each in found.shape.attention] == [(5, None)]
    assert found.shape.state.ssm_elements
    assert "'gemma9' is new" in found.shape.doubts[0]
    assert "unknown size" in found.shape.doubts[1]


def test_an_unknown_type_is_sized_by_its_place(tmp_path):
    metadata, tensors = SHAPES["tiny"]()
    forked = [(name, "FORK" if dtype == "Q4_K" else dtype, shape) for name, dtype, shape in tensors]
    found = read_model(write_gguf(tmp_path / "m.gguf", metadata, forked))
    assert found.weights.language == encode_header(metadata, forked)[1]
    assert "lacks (139)" in found.shape.doubts[0]


def test_mtp_layers_are_apart_from_the_others(tmp_path):
    keys = {"nextn_predict_layers": 1}
    found = read_custom(tmp_path, "glm4moe", keys, lambda n: ["attn_output", *["nextn.eh_proj"] * (n == 5)])
    assert (found.shape.layers, found.weights.mtp, found.own_draft_method) == (5, 64, "mtp")
    stripped = read_custom(tmp_path / "stripped", "glm4moe", keys)
    assert (stripped.shape.layers, stripped.shape.mtp_layers, stripped.own_draft_method) == (6, 1, None)


@pytest.mark.parametrize(
    ("architecture", "keys", "others", "expected"),
    [
        ("qwen3", {}, [], ("generate", False, None)),
        ("qwen3", {"pooling_type": 3}, [], ("embed", False, "lasttoken")),
        (
            "qwen3",
            {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]},
            ["cls.output"],
            ("rerank", False, None),
        ),
        ("bert", {"pooling_type": 2}, ["cls"], ("embed", True, "cls")),
        ("bert", {}, ["cls", "cls.output"], ("rerank", True, None)),
        ("bert", {"classifier.output_labels": ["a", "b", "c"]}, ["cls.output"], ("classify", True, None)),
    ],
)
def test_the_task_comes_from_the_pooling_and_the_classifier(tmp_path, architecture, keys, others, expected):
    found = read_custom(tmp_path, architecture, keys, others=others)
    assert (found.task, found.is_encoder, found.pooling) == expected


def test_parts_and_a_projector_on_the_hub_are_read_without_their_weights(tmp_path, hub):
    metadata, tensors = SHAPES["tiny"]()
    tensors.append(("blk.1.ffn_up_exps.weight", "F32", (1024, 1024, 4)))
    whole = read_model(write_gguf(tmp_path / "whole/m.gguf", metadata | make_tokenizer(20_000, 20_000), tensors))
    names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
    for number, (keys, held) in enumerate([(metadata | make_tokenizer(20_000, 20_000), []), ({}, tensors)]):
        place = {"split.no": number, "split.count": 2, "split.tensors.count": len(tensors)}
        write_gguf(tmp_path / "repo" / names[number], keys | place, held)
    write_projector(tmp_path / "repo/mmproj-F16.gguf")
    listing = {path.name: File(path.stat().st_size) for path in (tmp_path / "repo").iterdir()}
    snapshot = Snapshot(tmp_path / "absent", listing, "org/m", hub.publish("org/m", tmp_path / "repo"))
    for _ in range(2):
        found = read.read_checkpoint(snapshot, profiles.load_rulebook().config_defaults)
    assert (found.weights.language, found.weights.vision) == (whole.weights.language, 3 * 64 * 64 * 2)
    assert (found.shape.vocabulary, found.shape.vision_work) == (20_000, 2 * 64**2)
    assert found.chat.opening == "<|assistant|>"
    assert len(hub.sent) == 4  # two for the tokenizer's part, and none the second time
    assert sum(count for _, _, count in hub.sent) < 2**20


def overwrite(at, new):
    return lambda data: data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"\n<!doctype html>", "a web page"),
        (overwrite(0, b"tjgg"), "GGML format"),
        (overwrite(0, b"PK"), "not a GGUF file"),
        (overwrite(4, b"\0\0\0\3"), "big-endian"),
        (overwrite(4, b"\1"), "version 1, of 2023"),
        (overwrite(4, b"\4"), "version 4"),
        (overwrite(8, struct.pack("<Q", 2**60)), "tensors and"),
        (overwrite(24, struct.pack("<Q", 2**60)), "of names and settings"),
        (overwrite(52, b"\x63"), "unknown type"),
        (overwrite(52, struct.pack("<IIQ", 9, 8, 2**40)), "over 100 MB"),
        (lambda data: data[:300], "ends inside its header"),
        (lambda data: data[:-1], "run 1 B past the end"),
        (lambda data: data.replace(b"blk.1.attn_q.", b"blk.0.attn_q."), "twice"),
        (lambda data: data.replace(b"block_count", b"block_cuont"), "has no block_count"),
    ],
)
def test_a_damaged_file_is_refused_with_its_fault(tmp_path, cli, damage, fault):
    path = write_model(tmp_path / "m.gguf")
    path.write_bytes(damage(path.read_bytes()))
    result = cli("inspect", path)
    assert result.code == 2
    assert fault in " ".join(result.err.split())


@pytest.mark.parametrize(
    ("keys", "kind"),
    [({"general.type": "adapter"}, "a LoRA adapter"), ({"general.architecture": "clip"}, "a vision projector")],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, keys, kind):
    with pytest.raises(InputError, match=kind):
        read_model(write_model(tmp_path / "m.gguf", keys=keys))


def test_parts_that_do_not_belong_together_are_refused(tmp_path):
    first = write_model(tmp_path / "m.gguf", parts=2)
    second = first.with_name("m-00002-of-00002.gguf")
    write_model(tmp_path / "other/m.gguf", "qwen3-8b", parts=2).with_name(second.name).replace(second)
    with pytest.raises(InputError, match="a part of another model"):
        read_model(first)
    second.write_bytes(first.read_bytes())
    with pytest.raises(InputError, match="is part 1 of 2, and it was found as part 2 of 2"):
        read_model(first)
    with pytest.raises(InputError, match="is part 1 of 2, and it was found as part 1 of 1"):
        read_model(first.rename(tmp_path / "other/renamed.gguf"))


def test_a_header_reads_the_same_wherever_the_ranges_end(tmp_path, monkeypatch):
    snapshot = files.read_folder(write_model(tmp_path / "m.gguf", keys=make_tokenizer(300, 300)))
    whole = header.read_header(snapshot, "m.gguf")
    assert whole.lengths["tokenizer.ggml.merges"] == 300
    for length in random.Random(0).sample(range(4, 200), 20):
        for name in ("_FIRST_READ", "_LONGEST_READ", "MIB"):
            monkeypatch.setattr(header, name, length)
        assert header.read_header(snapshot, "m.gguf") == whole


def test_inspect_names_the_components(tmp_path, cli):
    report = cli("inspect", write_model(tmp_path / "m.gguf", "qwen3-next-80b", NO_TEMPLATE), "--json").json
    assert (report["quantization"], round(report["parameters"] / 1e9)) == ("Q4_K_M", 80)
    assert {each["name"] for each in report["components"]} == {
        *("experts", "shared experts", "routers", "attention", "recurrent layers"),
        *("embedding", "output head", "norms and other"),
    }


def test_diff_compares_tensors_and_keys_and_also_formats(tmp_path, cli):
    metadata, tensors = SHAPES["tiny"]()
    wider = [(name, "Q8_0" if ".attn_" in name and dtype == "Q4_K" else dtype, shape) for name, dtype, shape in tensors]
    old, new = write_model(tmp_path / "a.gguf", parts=2), tmp_path / "b.gguf"
    report = cli("diff", old, write_gguf(new, metadata | {"qwen3.context_length": 8192}, wider), "--json").json
    assert report["summary"].endswith("because the attention of layers 0-1 went from Q4_K to Q8_0.")
    assert [(each["key"], each["new"]) for each in report["settings"]] == [("qwen3.context_length", 8192)]
    assert (report["files"], report["unexplained_bytes"]) == ({}, 0)
    across = cli("diff", checkpoints.write(tmp_path / "hf", "tiny"), new, "--json").json
    assert ("attention", "BF16", "Q8_0") in [(each["name"], each["old"], each["new"]) for each in across["groups"]]
    assert across["unexplained_bytes"] == 0


def test_verify_finds_a_cut_part(tmp_path, cli):
    first = write_model(tmp_path / "m.gguf", keys=NO_TEMPLATE, parts=2)
    assert cli("verify", first, "--scales", "--json").json["checked"] == ["structure"]
    second = first.with_name("m-00002-of-00002.gguf")
    second.write_bytes(second.read_bytes()[:-4096])
    result = cli("verify", first)
    assert result.code == 1
    assert f"{second.name} of m is truncated" in result.out + result.err
