from pathlib import Path
from typing import Any

import click

from sparkserve.cli import output, parameters
from sparkserve.cli.help_sections import SectionedCommand
from sparkserve.cli.output import Result
from sparkserve.cli.views import quantize as view
from sparkserve.cli.views.terminal import TerminalReporter
from sparkserve.quantize import building
from sparkserve.quantize.preview import BuildRequest, preview_build

_PATH = click.Path(readable=False, path_type=Path)


@click.command("quantize", cls=SectionedCommand)
@parameters.model
@click.option("--format", metavar="FORMAT", help="nvfp4a16, nvfp4, fp8 or fp8-block. By default, the best for the GPU.")
@click.option(
    "-o", "--output", "folder", type=_PATH, metavar="FOLDER", help="A new folder. By default, NAME-FORMAT here."
)
@click.option("--dry-run", is_flag=True, help="Show each choice and what to expect. No weights are downloaded.")
@click.option("--calibration", type=_PATH, metavar="FILE", help="Calibrate nvfp4 on this text, in place of our own.")
@click.option("--keep", multiple=True, metavar="PATTERN", help="Leave these layers as they are too, such as self_attn.")
@click.option("--linear-attention", is_flag=True, help="Convert a hybrid model's recurrent layers too.")
@click.option("--tool-path", type=_PATH, metavar="PATH", help="Use this environment's llm-compressor.")
@click.option("--trust-remote-code", is_flag=True, default=None, help="Let calibration run the model's own Python.")
@click.option("-y", "--yes", is_flag=True, help="Install llm-compressor without asking.")
@click.option("--force", is_flag=True, help="Go ahead even if the build would not run here, or memory looks short.")
@parameters.min_free
@parameters.declare_options("engine", "machine", "offline")
@parameters.as_json
def command(model: str, dry_run: bool, tool_path: Path | None, yes: bool, force: bool, **values: Any) -> Result[object]:
    """Make a quantized build of MODEL in a new folder, and verify it. MODEL itself is never changed.

    It converts a file at a time, so MODEL may be larger than the memory. After Ctrl-C, the same command resumes.
    """
    asked = {name: values.pop(name) for name in ("format", "folder", "calibration", "keep", "linear_attention")}
    preview = preview_build(model, BuildRequest(**asked), parameters.parse_options(values))
    if dry_run:
        return view.describe_preview(preview, building.check_place(preview))
    output.print_progress(view.format_heading(preview))
    built = building.make_build(preview, building.BuildOptions(tool_path, yes, force), TerminalReporter())
    return view.describe_build(preview, built)
