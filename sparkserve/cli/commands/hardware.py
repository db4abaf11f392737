from dataclasses import asdict
from typing import Any

import click

from sparkserve.cli import options, output
from sparkserve.core.units import size
from sparkserve.hardware import named
from sparkserve.resolve import machines
from sparkserve.resolve.options import Options


@click.command("hardware")
@options.machine
@options.as_json
def command(**values: Any) -> None:
    """Show this machine, or a profile. Saved to a file, the JSON is accepted by --hardware FILE."""
    machine = machines.machine(Options.parse(values))
    driver = f", driver {machine.driver} (CUDA {machine.cuda})" if machine.driver else ""
    lines = [f"{machine.name}{driver}" if machine.gpus else "No NVIDIA GPU is visible."]
    for gpu in machine.gpus:
        memory = f"{size(gpu.free_bytes)} free of {size(gpu.total_bytes)}{', shared with the host' * machine.unified}"
        lines.append(f"GPU {gpu.index}: {gpu.name}, sm_{gpu.sm}, {memory}")
        lines += [f"  {output.plain(p.name)} (pid {p.pid}) holds {size(p.used_bytes)}" for p in gpu.processes]
    if not machine.gpus or (machine.detected and not machine.unified):
        lines.append(f"Host: {size(machine.host_free_bytes)} available of {size(machine.host_total_bytes)}")
    lines.append(f"Profiles for --hardware: {', '.join(named.all_profiles())}")
    output.result(asdict(machine), lines)
