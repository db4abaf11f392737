"""Small repos to publish on the loopback Hub."""

import tempfile
from pathlib import Path

from sparkserve.checkpoint import cache
from support import checkpoints

REPO = "org/model"
SPARK = ("--hardware", "dgx-spark", "--engine-version", "0.25.1")


def publish(hub, repo=REPO, *, files=None, shards=2, width=2048, **changes):
    """A tiny model with a tokenizer and about 2 MB of weights. Returns its commit."""
    config = checkpoints.MODELS["tiny"][0] | {"intermediate_size": width} | changes
    with tempfile.TemporaryDirectory() as scratch:
        folder, tensors = Path(scratch), checkpoints.tensors_of(config)
        checkpoints.write(folder, tensors=tensors, shards=shards, template="{{ messages }}", **config)
        for name, text in {"tokenizer.json": "{}", **(files or {})}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        return hub.publish(repo, folder)


def publish_too_large(hub, repo=REPO):
    """Its weights are small, but not even a short request's KV cache fits a GPU."""
    return publish(hub, repo, kv_lora_rank=2**30)


def cached(commit, repo=REPO):
    return cache.locate_snapshot(repo, commit)


def weight_bytes(hub):
    """How much the Hub has sent from beyond the headers."""
    return sum(count for name, first, count in hub.sent if name.endswith(".safetensors") and first + count > 2**17)


def hold_back_weights(hub, gate):
    """Stall the download of weights until the event is set. A plan may still read their headers."""

    def wait(path):
        if path.endswith(".safetensors") and any(cache.locate_root().glob("*/blobs/*.incomplete")):
            gate.wait(60)

    hub.before_reply = wait
