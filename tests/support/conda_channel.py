"""A conda channel in a folder, whose llama.cpp is a script that answers --version and --help."""

import hashlib
import io
import json
import platform
import tarfile

HELP = """\
----- common params -----

-c,    --ctx-size N                     size of the prompt context
                                        (env: LLAMA_ARG_CTX_SIZE)
"""


def write_script(version="1 (3c585b3)", help_text=HELP):
    return (
        f"#!/bin/sh\nif [ $1 = --version ]; then echo 'version: {version}' >&2; else cat <<'END'\n{help_text}END\nfi\n"
    )


def publish(root, number, variant, cuda_library=None):
    """Add a build to the channel, and return the package's path."""
    subdir = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[platform.machine()]
    record = {"name": "llama.cpp", "version": str(number), "build": f"{variant}_h0_0", "build_number": 0}
    record |= {"subdir": subdir, "depends": ["__cuda"] if variant.startswith("cuda") else []}
    files = {"bin/llama-server": write_script().encode(), "variant": variant.encode()}
    files |= {"lib/libggml-cuda.so": cuda_library} if cuda_library else {}
    paths = {"paths_version": 1, "paths": [{"_path": name, "path_type": "hardlink"} for name in files]}
    files |= {"info/index.json": json.dumps(record).encode(), "info/paths.json": json.dumps(paths).encode()}
    indexes = {name: root / "conda-forge" / name / "repodata.json" for name in (subdir, "noarch")}
    for index in indexes.values():
        if not index.exists():
            index.parent.mkdir(parents=True)
            index.write_text('{"packages": {}}')
    package = indexes[subdir].with_name(f"llama.cpp-{number}-{record['build']}.tar.bz2")
    with tarfile.open(package, "w:bz2") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755
            archive.addfile(member, io.BytesIO(data))
    listed = json.loads(indexes[subdir].read_text())
    listed["packages"][package.name] = record | {"sha256": hashlib.sha256(package.read_bytes()).hexdigest()}
    indexes[subdir].write_text(json.dumps(listed))
    return package
