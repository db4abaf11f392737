"""Lists or installs conda packages with rattler. It runs as a script, so that an interrupt stops all its threads.

It takes one request as JSON, and writes a JSON object a line: `step` while it works, and then `builds` or `error`.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any

import rattler


def send(**fields: object) -> None:
    os.write(1, f"{json.dumps(fields)}\n".encode())


class _Progress(rattler.InstallerReporter):
    """Reports each quarter of the download, and its end."""

    def __init__(self, total_bytes: int) -> None:
        self._total, self._quarter = max(total_bytes, 1), 0
        self._done: list[int] = []

    def on_download_start(self, cache_entry: int) -> int:
        self._done.append(0)
        return len(self._done) - 1

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._done[download_idx] = progress
        if (quarter := min(4 * sum(self._done) // self._total, 4)) > self._quarter:
            self._quarter = quarter
            send(step=f"downloaded {25 * quarter}%" if quarter < 4 else "unpacking")


async def _list_builds(request: dict[str, Any], gateway: rattler.Gateway) -> list[tuple[str, str]]:
    found = await gateway.query([request["channel"]], [rattler.Subdir.current()], [request["spec"]], recursive=False)
    return [(str(record.version), str(record.build)) for records in found for record in records]


async def _install(request: dict[str, Any], gateway: rattler.Gateway, client: rattler.Client) -> None:
    # sparkserve has read the driver already, and rattler would load it.
    host = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides(cuda=rattler.Override.string(request["cuda"])))
    records = await rattler.solve([request["channel"]], [request["spec"]], gateway, virtual_packages=host)
    total = sum(record.size or 0 for record in records)
    send(step=f"downloading {len(records)} packages from conda-forge ({total / 2**20:.0f} MiB)")
    await rattler.install(
        records,
        request["folder"],
        cache_dir=Path(request["downloads"]),
        client=client,
        reporter=_Progress(total),  # type: ignore[abstract]  # its other callbacks do nothing
        alternative_target_prefix=request["target"],
    )


async def _answer(request: dict[str, Any]) -> None:
    client = rattler.Client([rattler.networking.RetryMiddleware()])
    gateway = rattler.Gateway(cache_dir=Path(request["index_cache"]), client=client)
    if "folder" in request:
        await _install(request, gateway, client)
    else:
        send(builds=await _list_builds(request, gateway))


if __name__ == "__main__":
    try:
        asyncio.run(_answer(json.loads(sys.stdin.read())))
    except Exception as error:
        send(error=str(error) or repr(error))
        os._exit(1)
    os._exit(0)  # rattler's threads may still call Python while that shuts down
