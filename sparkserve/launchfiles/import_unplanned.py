"""Keeps an engine's command as a `command` entry, where a planned one would not serve the same thing."""

import os
from dataclasses import replace

from sparkserve.core.errors import InputError
from sparkserve.core.launch_rules import Obstacle
from sparkserve.engines.installed import releases
from sparkserve.launchfiles import launch
from sparkserve.launchfiles.formats import llama_swap
from sparkserve.launchfiles.formats.source import Program, Source
from sparkserve.launchfiles.shell.invocation import Invocation, Reading


def find_obstacle(source: Source, found: Invocation) -> Obstacle | None:
    """Return the first reason not to plan a launch. Where a proxy's own command can be kept, a doubt is enough."""
    if obstacles := launch.list_obstacles(found):
        return obstacles[0]
    rules, container = found.engine and found.engine.launch_rules, found.call.container
    if not (rules and container and source.program and found.engine):
        return None
    if not rules.start_image(container.image or "", ()):
        return Obstacle(f"its image is not one of {found.engine.title}'s own", "")
    model = rules.find_model(launch.read_roughly(found.engine, found.call).arguments) or ""
    is_inside = model.startswith(("/", ".")) and found.call.on_host(model) == model
    return Obstacle("its model is in no folder of this machine", "") if is_inside else None


def build_program(source: Source, found: Invocation, obstacle: Obstacle, reading: Reading) -> Program:
    """Return the program that starts the server as the file did, or raise InputError if there can be none."""
    if source.program:
        return source.program
    engine, call = found.engine, found.call
    if not engine or call.container or not obstacle.is_one_model:
        fix = "Start it as before, and add it with: sparkserve add NAME --url URL"
        raise InputError(f"It cannot be planned, since {obstacle.reason}.", fix if call.container else obstacle.fix)
    flag, words = engine.traits.flags.port, [*found.launcher, *call.words]
    if not (port := engine.read(call.words, call.env, releases.load_newest_table(engine)).value(flag)):
        words += [flag, port := llama_swap.PORT]
    program = Program((), call.env, call.folder, f"http://localhost:{port}", "/health", (), None)
    return replace(program, words=tuple(_locate_word(word, found, reading) for word in words))


def _locate_word(word: str, found: Invocation, reading: Reading) -> str:
    """Return a word with a relative path made whole, since the entry runs in the config's folder."""
    path = reading.locate_file(word, found.call)
    return path if not word.startswith("-") and ("/" in word or "." in word) and os.path.exists(path) else word
