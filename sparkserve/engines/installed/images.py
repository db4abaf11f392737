"""Container images: what their names say, and what a look inside them finds."""

import contextlib
import functools
import io
import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from sparkserve import disk
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.machine import Machine
from sparkserve.core.packaging import ImageTag, Packaging
from sparkserve.core.release import Install, Release, label_build
from sparkserve.core.table import Table
from sparkserve.core.traits import ImageNames
from sparkserve.engines import registry
from sparkserve.engines.installed import releases

TOOLS = ("docker", "podman")
TOOL_VARIABLE = "SPARKSERVE_CONTAINER_TOOL"

_DOCKER_HUB = "docker.io/"
_REFERENCE = re.compile(r"([A-Za-z0-9][\w.:-]*/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@\w+:[0-9a-f]+)?", re.ASCII)
_NO_SUCH_PROGRAM = re.compile(r"exec(utable file|:) .*(not found|no such file)", re.IGNORECASE)
# It writes a zip file of the engines' Python source and the names of the installed distributions. It imports neither.
_PROBE = """
import importlib.metadata, importlib.util, io, json, pathlib, sys, zipfile
sys.path[:] = [entry for entry in sys.path if entry]
buffer = io.BytesIO()
with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
    found = [(each.metadata["Name"], each.version) for each in importlib.metadata.distributions()]
    archive.writestr("packages.json", json.dumps({name: version for name, version in reversed(found) if name}))
    origin = getattr(importlib.util.find_spec(sys.argv[1]), "origin", None)
    for path in pathlib.Path(origin).parent.rglob("*.py") if origin else ():
        if path.is_file():
            archive.write(path, pathlib.Path(sys.argv[1], path.relative_to(pathlib.Path(origin).parent)))
sys.stdout.buffer.write(buffer.getvalue())
"""


class _Contents(Struct, frozen=True):
    release: Release | None  # None if the engine is not there
    packages: dict[str, str]


class _Program(Struct, frozen=True):
    path: str = ""
    table: Table | None = None  # None if the engine is not there


def check_name(image: str) -> str:
    if not _REFERENCE.fullmatch(image):
        raise InputError(f"{image!r} is not the name of an image.", "Give one such as vllm/vllm-openai:v0.25.1.")
    return image


def read_tagged_version(image: str) -> str | None:
    """Return the engine release in the tag of an engine's official image, or None. NVIDIA's tags are months."""
    if tag := _read_program_tag(image):
        return tag.release
    match = re.search(r":v(\d+\.\d+\.\d+)", image) if find_official_engine(image) else None
    return match[1] if match else None


def find_official_engine(image: str) -> Engine | None:
    """Return the engine whose official image this is, or a mirror of it in another registry."""
    name = _strip_tag(image).rpartition("/")[2]
    for engine in registry.load_engines().values():
        if name in _list_own_names(engine) or (engine.packaging and engine.packaging.read_image(image)):
            return engine
    return None


def find_entrypoint(image: str) -> tuple[str, ...] | None:
    """Return the words that an image puts before its arguments, or None if we do not know its family."""
    if official := _find_on_docker_hub(image):
        return official.entrypoint
    if (tag := _read_program_tag(image)) and tag.starts_program:
        return (tag.program,)
    # NVIDIA's prepare CUDA, and then run the arguments as a command.
    return () if image.startswith(("nvcr.io/nvidia/", "ghcr.io/nvidia-ai-iot/")) else None


def guess_entrypoint(image: str) -> tuple[str, ...]:
    """Guess an image's entrypoint: one that is named after an official image was most likely built on it."""
    engines = (each for each in registry.load_engines().values() if any(n in image for n in _list_own_names(each)))
    return next((engine.traits.images.entrypoint for engine in engines), ())


def qualify_name(image: str) -> str:
    """Put docker.io/ before the name of an engine's official image, since Podman does not assume Docker Hub."""
    return _DOCKER_HUB + image.removeprefix(_DOCKER_HUB) if _find_on_docker_hub(image) else image


def choose_tool() -> str:
    """Return `docker` or `podman`: the one that the user named, or else the first on PATH."""
    if named := os.environ.get(TOOL_VARIABLE):
        if named not in TOOLS:
            raise InputError(f"{TOOL_VARIABLE} is {named!r}.", "Set it to docker or podman.")
        return named
    docker, podman = map(shutil.which, TOOLS)
    return "podman" if podman and (not docker or _is_podman(Path(docker))) else "docker"


def find_digest(image: str) -> str | None:
    """Return the digest of an image, or None if it is not on this machine."""
    try:
        return _run_tool("image", "inspect", "--format", "{{.Id}}", image, seconds=30).decode().strip() or None
    except SparkserveError:
        return None


def read_variable(image: str, name: str) -> str | None:
    """Return the value that an image on this machine gives a variable."""
    each_on_a_line = "{{range .Config.Env}}{{println .}}{{end}}"
    with contextlib.suppress(SparkserveError):
        listed = _run_tool("image", "inspect", "--format", each_on_a_line, image, seconds=30)
        return dict(line.partition("=")[::2] for line in os.fsdecode(listed).splitlines()).get(name)
    return None


def pull(image: str) -> None:
    _run_tool("pull", qualify_name(image) if choose_tool() == "podman" else image, seconds=None)


def tag_default(image: str, version: str | None, machine: Machine) -> str:
    """Return a profile's image, tagged with `version` if it is the engine's own, or else with the default release."""
    if image == _strip_tag(image) and (engine := find_official_engine(image)):
        image += f":v{releases.choose_image_default(engine, machine)}"
    if version and read_tagged_version(image):
        return re.sub(r":v[\d.]+", lambda _: f":v{version.removeprefix('v').partition('+')[0]}", image)
    return image


def find_release(engine: Engine, image: str, version: str | None, machine: Machine) -> Release | None:
    """Return the engine release in an image, or None if the engine is not in it.

    It goes by the tag, else by the image's contents, else by `version`.
    """
    if engine.packaging:
        return _find_program(engine, engine.packaging, image, version, machine)
    packages: dict[str, str] = {}
    if tagged := read_tagged_version(image):
        is_for_cpu = _strip_tag(image).rpartition("/")[2] == engine.traits.images.cpu.rpartition("/")[2]
        found = releases.describe_version(engine, label_build(tagged, cpu=is_for_cpu))
        found_by = f"the tag of {image}"
    elif digest := find_digest(image):
        key = (digest, engine.name, version, releases.list_versions(engine))
        contents = disk.cache_result("images", key, _Contents, lambda: _probe_image(engine, digest, version))
        if not contents.release:
            return None
        # Only its source was read, and its kernels need not be the wheel's.
        found, packages = replace(contents.release, build_known=False), contents.packages
        found_by = f"a look inside {image}"
    elif version:
        found = replace(releases.describe_version(engine, version), build_known=False)
        found_by = f"--engine-version, for {image}"
    else:
        found = releases.describe_version(engine, releases.choose_default(engine, machine))
        found = replace(found, exact=False, assumed=True, build_known=False)
        found_by = "a guess, since the image is not here"
    # The paths are the container's, where the engine is on PATH.
    install = Install(
        engine.name, found.version, Path(engine.name), Path("python3"), Path(os.devnull), packages, found_by
    )
    return replace(found, install=install, packages=releases.list_libraries(packages) or engine.usual_packages)


def _find_program(
    engine: Engine, packaging: Packaging, image: str, version: str | None, machine: Machine
) -> Release | None:
    """Return the release of a program in an image. One that is here is asked for its flags, whatever its tag."""
    tag = packaging.read_image(image)
    named = (tag and tag.release) or version
    program = _Program(tag.program if tag else engine.program)
    found_by = f"the tag of {image}" if tag and tag.release else f"--engine-version, for {image}"
    if digest := find_digest(image):
        probe = functools.partial(_probe_program, packaging, digest)
        program = disk.cache_result("images", (digest, engine.name), _Program, probe)
        if not program.table:
            return None
        named, found_by = named or program.table.release, f"a look inside {image}"
    release = label_build(named or releases.find_newest(engine), cpu=tag.cpu if tag else not machine.gpus)
    found = releases.describe_table(engine, release, program.table)
    if not named:
        found, found_by = replace(found, exact=False, assumed=True), "a guess, since the image is not here"
    install = Install(engine.name, release, Path(program.path), None, Path(os.devnull), {}, found_by)
    return replace(found, install=install, build_known=False)


def _probe_program(packaging: Packaging, digest: str) -> _Program:
    """Run an image's program, with no network, to read its release and flags."""

    def ask(path: str, flag: str) -> str:
        words = ("run", "--rm", "--network", "none", "--entrypoint", path, digest, flag)
        return _run_tool(*words, seconds=120, with_errors=True).decode(errors="replace")

    for path in packaging.image_programs:
        try:
            if table := packaging.probe(functools.partial(ask, path)):
                return _Program(path, table)
        except SparkserveError as error:
            if not _NO_SUCH_PROGRAM.search(error.message):
                raise
    return _Program()


def _read_program_tag(image: str) -> ImageTag | None:
    engine = find_official_engine(image)
    return engine.packaging.read_image(image) if engine and engine.packaging else None


def _strip_tag(image: str) -> str:
    return re.sub(r"(:[^/@]*)?(@.*)?$", "", image, count=1)


def _list_own_names(engine: Engine) -> list[str]:
    return [name.rpartition("/")[2] for name in (engine.traits.images.gpu, engine.traits.images.cpu) if name]


def _find_on_docker_hub(image: str) -> ImageNames | None:
    """Return the engine's image names if this is one of its official images on Docker Hub."""
    name = _strip_tag(image).removeprefix(_DOCKER_HUB)
    return next((each.images for each in registry.list_traits() if name in (each.images.gpu, each.images.cpu)), None)


def _is_podman(program: Path) -> bool:
    """Return True if a program is really Podman. The package podman-docker installs a script called docker."""
    with contextlib.suppress(OSError), program.open("rb") as file:
        start = file.read(1024)
        return program.resolve().name == "podman" or (start.startswith(b"#!") and b"/podman " in start)
    return False


def _probe_image(engine: Engine, digest: str, version: str | None) -> _Contents:
    """Run a script in an image, with no network, to read its packages and the engine's source."""
    import zipfile

    words = ("run", "--rm", "--network", "none", "--entrypoint", "python3", digest, "-c", _PROBE, engine.name)
    with tempfile.TemporaryDirectory() as folder:
        try:
            with zipfile.ZipFile(io.BytesIO(_run_tool(*words, seconds=300))) as archive:
                named = json.loads(archive.read("packages.json"))
                archive.extractall(folder)
        except (zipfile.BadZipFile, KeyError, ValueError):
            message = f"The python3 of the image {digest[:19]} gave no list of its packages."
            raise SparkserveError(message, "Use an image with the engine on its PATH.", code="container") from None
        packages = {re.sub(r"[_.]+", "-", name).lower(): str(each) for name, each in named.items()}
        own = packages.get(engine.name) or packages.get(f"{engine.name}-cpu")
        if not own:
            return _Contents(None, packages)
        version = label_build(version, cpu="+cpu" in own) if version else own  # for a build that misreports itself
        return _Contents(releases.describe_source(engine, version, Path(folder, engine.name)), packages)


def _run_tool(*words: str, seconds: int | None, with_errors: bool = False) -> bytes:
    """Run docker or podman, and return its output. Raise SparkserveError if it fails."""
    program = choose_tool()
    try:
        done = subprocess.run([program, *words], stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except FileNotFoundError:
        fix = "Install Docker or Podman, or leave out --image."
        raise SparkserveError(f"{program} is not on PATH.", fix, code="container") from None
    except subprocess.TimeoutExpired:
        said = f"no answer in {seconds} s"
    else:
        if not done.returncode:
            return done.stderr + done.stdout if with_errors else done.stdout
        said = " ".join(done.stderr.decode(errors="replace").split())[-400:]
    fix = f"Check the image's name, and that this user may run: {program} info. {TOOL_VARIABLE} chooses the tool."
    raise SparkserveError(f"{program} {words[0]} failed: {said}", fix, code="container")
