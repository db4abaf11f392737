"""The KV that servers have kept on disk."""

from collections.abc import Callable
from pathlib import Path

from sparkserve.core.errors import SparkserveError
from sparkserve.library.cleanup import items
from sparkserve.library.cleanup.items import Item
from sparkserve.store import config, kept_kv, servers
from sparkserve.store.kept_kv import KvOwner


def list_kept_kv(is_chosen: Callable[[KvOwner], bool]) -> list[Item]:
    """Return the folders of the chosen owners, with their sizes."""
    return [
        Item("kept KV", owner.name or folder.name, folder, items.measure_folder(folder)[0])
        for folder, owner in kept_kv.list_owners().items()
        if is_chosen(owner)
    ]


def is_unused(owner: KvOwner) -> bool:
    """Return True if the server does not run, and no entry of its name asks for kept KV."""
    if any(server.name == owner.name for server in servers.list_running()):
        return False
    try:
        found = config.load_file(Path(owner.config)) if owner.config else None
    except (SparkserveError, OSError):  # a broken config may still want it
        return False
    if not found or not (key := found.find_entry(owner.name)):
        return True
    return str({**found.defaults, **found.models[key]}.get("keep_kv", "off")).lower() == "off"
