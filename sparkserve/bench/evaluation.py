"""Scores a server with lm-evaluation-harness, which runs as a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkserve import disk
from sparkserve.bench.endpoint import Endpoint
from sparkserve.core.command import bypass_proxy
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.engines.routes import COMPLETIONS

_CONCURRENT = 16


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    score: float
    error: float | None  # the standard error
    higher_is_better: bool = True


@dataclass(frozen=True)
class Harness:
    executable: str
    tasks: tuple[str, ...]
    arguments: tuple[str, ...] = ()

    def run(self, endpoint: Endpoint, tokenizer: Path | None) -> list[Score]:
        """Run the harness against a server, and return its scores.

        With no tokenizer, only the tasks that generate text can run.
        """
        model: dict[str, Any] = {"model": endpoint.model, "base_url": endpoint.url + COMPLETIONS}
        model |= {"num_concurrent": _CONCURRENT, "timeout": 3600, "verify_certificate": not endpoint.ours}
        model |= {
            "tokenizer_backend": "huggingface" if tokenizer else "none",
            "tokenizer": tokenizer and str(tokenizer),
        }
        model |= {"max_length": context} if (context := endpoint.fetch_context()) else {}
        # The user's own OpenAI key must not go to this server.
        env = os.environ | {"OPENAI_API_KEY": endpoint.key or "none", "HF_HUB_DISABLE_TELEMETRY": "1"}
        env |= bypass_proxy(endpoint.url, env)
        log = disk.locate_state_folder() / "eval.log"
        disk.write(log, "", 0o600)
        with tempfile.TemporaryDirectory() as folder, log.open("wb") as said:
            argv = [self.executable, "run", "--model", "local-completions", "--model_args", json.dumps(model)]
            argv += ["--tasks", *self.tasks, *self.arguments, "--output_path", folder]
            ended = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=said, stderr=said, env=env, check=False)
            reports = [json.loads(path.read_text()) for path in Path(folder).rglob("results*.json")]
        if ended.returncode or not reports:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            raise SparkserveError(f"lm-evaluation-harness failed: {last}", f"Read {log}", code="eval-failed")
        return list(read_scores(reports[0]))


def find_harness(tasks: Sequence[str], arguments: Sequence[str]) -> Harness:
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (executable := shutil.which("lm_eval", path=path)):
        fix = "Install it with: pip install 'sparkserve[eval]'"
        raise InputError("--eval needs lm-evaluation-harness, and lm_eval is not on PATH.", fix, code="no-harness")
    return Harness(executable, tuple(tasks), tuple(arguments))


def read_scores(report: dict[str, Any]) -> Iterator[Score]:
    """Yield the scores in the harness's report. A group that has a score of its own stands for its members."""
    results, groups = report["results"], report.get("group_subtasks", {})
    scored = {task for task, figures in results.items() if any("," in name for name in figures)}
    for task in sorted(scored - {member for group in scored for member in groups.get(group, ())}):
        for name, value in results[task].items():
            metric, comma, variant = name.partition(",")
            if comma and not metric.endswith("_stderr") and isinstance(value, int | float):
                error = results[task].get(f"{metric}_stderr,{variant}")
                rising = report.get("higher_is_better", {}).get(task, {}).get(metric) is not False
                label = metric if variant == "none" else f"{metric} ({variant})"
                yield Score(task, label, value, error if isinstance(error, int | float) else None, rising)
