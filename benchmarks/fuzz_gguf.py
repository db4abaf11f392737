"""Feeds damaged GGUF headers to `inspect`. Exits 1 on a traceback, a hang, or more than 300 MB.

    nice python benchmarks/fuzz_gguf.py [SECONDS [SEED [FILE.gguf]...]]

It starts from the shapes of the quick tests and from any files given. It damages their bytes, or writes well-formed
headers with wrong values. First come the most costly headers that we could think of. Inputs that fail are saved in the
current folder.
"""

import random
import resource
import shutil
import signal
import struct
import sys
import time
import traceback
from pathlib import Path

from scratch import open_scratch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from sparkserve import disk
from sparkserve.catalog import profiles
from sparkserve.checkpoint import files, read
from sparkserve.cli.views.checkpoint import describe_checkpoint
from sparkserve.core.errors import InputError
from support import gguf_files

MOST_SECONDS = 10
MOST_MB = 300
NUMBERS = [0, 1, 2, 3, 8, 9, 13, 255, 999, 1000, 1001, 19_999, 2**16, 10**7, 2**31 - 1, 2**31, 2**32 - 1]
VALUES = [*NUMBERS, True, False, -1.0, 0.5, 1e30, float("nan"), float("inf"), "", "x", "\0\x1b[2J", "clip"]
VALUES += [[0], [1, 0], [True] * 999, [7] * 62, [0] * 62, ["a", "b"], [0.5], [1] * 1001]
KEYS = [
    *("block_count", "nextn_predict_layers", "pooling_type", "classifier.output_labels", "num_loops", "wkv.head_size"),
    *("kda.head_dim", "shortconv.l_cache", "token_shift_count", "attention.shared_kv_layers", "expert_count"),
    *("attention.sliding_window", "attention.sliding_window_pattern", "attention.key_length_swa"),
]
PLAIN_KEYS = [
    "general.architecture",
    "general.alignment",
    "general.file_type",
    "general.type",
    "clip.vision.block_count",
]
PLAIN_KEYS += ["tokenizer.ggml.tokens", "model_type", "fixed_window", "slides_with_layers"]
NAMES = ["", "cls.output.weight", "blk.1.ssm_a", "blk.999999999.attn_q.weight", "blk.1.nextn.enorm.weight", "a\n.bias"]


class TooSlow(BaseException):
    pass


def list_costly():
    """Yield headers that are as slow or as large as the limits allow, each with the size of its file."""
    start = struct.pack("<4sIQQQ1sII", b"GGUF", 3, 0, 1, 1, b"k", 9, 8)
    yield start + struct.pack("<Q", 12_000_000), 2**40  # the holes read as empty texts
    yield start + struct.pack("<Q", 2**62), 2**40
    metadata, tensors = gguf_files.SHAPES["tiny"]()
    for keys, more in (
        ({f"k{n}": [70_000] * 1000 for n in range(110)}, []),
        ({f"k{n}": "\1" * 4000 for n in range(990)}, []),
        ({"tokenizer.chat_template": "{{ messages }}\1" * 250_000}, []),
        ({}, [(f"blk.{n}{'.ple.' * 25}", "F32", (1, 1, 1, 1)) for n in range(19_900)]),
    ):
        header, payload = gguf_files.encode_header(metadata | keys, tensors + more)
        yield header, len(header) + payload


def change_values(model, draw):
    metadata, tensors = dict(model[0]), list(model[1])
    for _ in range(draw.choice((0, 1, 1, 2, 5))):
        own = f"{model[0]['general.architecture']}.{draw.choice(KEYS)}"
        key, place = draw.choice((own, draw.choice(PLAIN_KEYS), draw.choice([*metadata]))), draw.randrange(len(tensors))
        if (choice := draw.random()) < 0.7:
            metadata[key] = draw.choice(VALUES)
        elif choice < 0.8:
            metadata.pop(key, None)
        else:
            dimensions = tuple(draw.choices((0, 1, 256, 4096), k=draw.randrange(5)))
            tensors[place] = draw.choice((*NAMES, tensors[place][0])), draw.choice([*gguf_files.TYPES]), dimensions
    header, payload = gguf_files.encode_header(metadata, tensors)
    return header, len(header) + payload


def damage_bytes(header, total, draw):
    data = bytearray(header)
    for _ in range(draw.choice((1, 1, 2, 4, 10))):
        at = draw.randrange(min(len(data), draw.choice((64, 2000, len(data)))) + 1)
        number = draw.choice((*NUMBERS, 2**63, 2**64 - 1)).to_bytes(8, "little")
        new = draw.choice((number, number[:4], number[:1], draw.randbytes(1), draw.randbytes(16), data[at - 40 : at]))
        data[at : at + draw.choices((len(new), 0, 50), (8, 1, 1))[0]] = new
    return data, draw.choices((total, draw.randrange(len(data) + 1), 2**40), (8, 1, 1))[0]


def list_inputs(draw, given):
    yield from list_costly()
    models = [build() for build in gguf_files.SHAPES.values()]
    models += [models[0]] * 8
    models = [(keys | gguf_files.make_tokenizer(50, 50), tensors[:100]) for keys, tensors in models]
    for keys, _ in models:
        keys.pop("tokenizer.chat_template")  # each new one would start a process
    while True:
        if given and draw.random() < 0.01:
            with (path := draw.choice(given)).open("rb") as file:
                yield damage_bytes(file.read(16 * 2**20), path.stat().st_size, draw)
        else:
            changed = change_values(draw.choice(models), draw)
            yield damage_bytes(*changed, draw) if draw.random() < 0.6 else changed


def give_up(*_):
    raise TooSlow


def main(scratch, seconds="600", seed="0", *given):
    resource.setrlimit(resource.RLIMIT_AS, (5 * MOST_MB * 10**6,) * 2)
    signal.signal(signal.SIGPROF, give_up)
    defaults, deadline = profiles.load_rulebook().config_defaults, time.monotonic() + int(seconds)
    path, count, refused, slowest, faults = scratch / "model.gguf", 0, 0, 0.0, set()
    for count, (header, total) in enumerate(list_inputs(random.Random(int(seed)), [*map(Path, given)]), 1):
        with path.open("wb") as file:
            file.write(header)
            file.truncate(min(total, 2**42))
        shutil.rmtree(disk.locate_cache_folder() / "gguf", ignore_errors=True)
        started = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        try:
            checkpoint = read.read_checkpoint(files.read_folder(path), defaults)
            assert checkpoint == read.read_checkpoint(checkpoint.snapshot, defaults), "the cache changed it"
            [*describe_checkpoint(checkpoint).lines]
        except InputError:
            refused += 1
        except (Exception, TooSlow) as error:
            where = traceback.extract_tb(error.__traceback__)[-2 if isinstance(error, TooSlow) else -1]
            if (fault := f"{type(error).__name__} at {where.filename}:{where.lineno}") not in faults:
                faults.add(fault)
                Path(f"fuzz-{seed}-{count}.gguf").write_bytes(header)
                print(f"fuzz-{seed}-{count}.gguf, of {total} bytes: {fault}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        slowest = max(slowest, time.process_time() - started)
        if time.monotonic() > deadline:
            break
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"{count:,} inputs in {time.process_time():.0f} s of CPU time, {refused:,} refused, {len(faults)} faults")
    print(f"the slowest took {slowest:.1f} s, and the process at most {peak:.0f} MB")
    return int(bool(faults) or peak > MOST_MB)


if __name__ == "__main__":
    with open_scratch() as folder:
        sys.exit(main(folder, *sys.argv[1:]))
