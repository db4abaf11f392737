from typing import Any

import click

from sparkserve.cli import output, parameters
from sparkserve.cli.output import Result
from sparkserve.core.units import size
from sparkserve.hardware import named
from sparkserve.resolve import machines


@click.command("hardware")
@parameters.machine
@parameters.as_json
def command(**values: Any) -> Result[object]:
    """Show this machine, or a profile. Saved to a file, the JSON is accepted by --hardware FILE."""
    machine = machines.describe_machine(parameters.parse_options(values))
    driver = f", driver {machine.driver} (CUDA {machine.cuda})" if machine.driver else ""
    lines = [f"{machine.name}{driver}" if machine.gpus else "No NVIDIA GPU is visible."]
    for gpu in machine.gpus:
        sharing = ", shared with the host" if machine.unified else ""
        memory = f"{size(gpu.free_bytes)} free of {size(gpu.total_bytes)}{sharing}"
        lines.append(f"GPU {gpu.index}: {gpu.name}, sm_{gpu.sm}, {memory}")
        lines += [f"  {output.sanitize(p.name)} (pid {p.pid}) holds {size(p.used_bytes)}" for p in gpu.processes]
    if not machine.gpus or (machine.detected and not machine.unified):
        lines.append(f"Host: {size(machine.host_free_bytes)} available of {size(machine.host_total_bytes)}")
    lines.append(f"Profiles for --hardware: {', '.join(named.load_profiles())}")
    return Result(machine, lines)
