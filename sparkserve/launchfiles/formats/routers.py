"""Divides an engine's command that serves several models in turn into a launch for each."""

from dataclasses import replace

from sparkserve.engines.installed import releases
from sparkserve.launchfiles.formats import llama_swap
from sparkserve.launchfiles.formats.source import Source, name_keys
from sparkserve.launchfiles.shell import arguments
from sparkserve.launchfiles.shell.invocation import Reading


def divide_source(source: Source, reading: Reading) -> list[Source]:
    """Return a source for each model of a router. Any other stays whole, as does a router behind a proxy."""
    found = source.invocation
    if source.program or not (found and found.engine and (rules := found.engine.launch_rules)):
        return [source]
    table = releases.load_newest_table(found.engine)
    call = arguments.complete_switches(found.call, table)
    given = found.engine.read(call.words, call.env, table)
    shared = [replace(each, words=each.words or (each.flag, *each.values)) for each in given.arguments]
    models = rules.list_routed(shared, table, lambda name: reading.read_file(reading.locate_file(name, call)))
    env = {name: value for name, value in call.env.items() if not found.engine.read((), {name: value}, table).arguments}
    sources = []
    for model in models:
        reading.spend(10 + len(model.words))
        own = replace(call, words=(*model.words, found.engine.traits.flags.port, llama_swap.PORT), env=env)
        lost = ["the router's address and limits (`sparkserve serve` takes its place)", *name_keys(model.ignored, ())]
        sources.append(replace(source, name=model.name, invocation=replace(found, call=own)).add_losses(lost))
    return sources or [source]
