"""Whatever is added, pinned, pulled, moved and removed, no file of a current pin is deleted or fetched twice."""

import shutil
import tempfile
import tomllib
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from sparkserve.checkpoint import cache
from support.repos import REPO, SPARK, publish, weight_bytes
from support.stock import survey

PROJECTS = st.sampled_from("ab")
# The first two have the same weights, and the third shares one shard with them.
REVISIONS = [{}, {"rms_norm_eps": 0.5}, {"width": 4096}]


@pytest.mark.full
def test_what_a_current_pin_needs_is_neither_deleted_nor_fetched_twice(hub, cli, tmp_path, monkeypatch):
    commits = [publish(hub, **changes) for changes in REVISIONS]

    class History(RuleBasedStateMachine):
        """Two projects share one cache. The test reads their locks itself, wherever they are by now."""

        @initialize(project=PROJECTS)
        def begin(self, project):
            self.top = Path(tempfile.mkdtemp(dir=tmp_path))
            for kind in ("CACHE", "STATE"):
                monkeypatch.setenv(f"XDG_{kind}_HOME", str(self.top / kind))
            self.folders = {name: Path(tempfile.mkdtemp(dir=self.top)) for name in "ab"}
            self.owed = set()  # the blobs that were here, and that some pin has needed ever since
            hub.heads[REPO] = commits[0]
            self.add(project)
            self.pull(project)

        def do(self, project, *words):
            monkeypatch.chdir(self.folders.get(project, self.top))
            result = cli(*words, "--json")
            assert result.code == 0 or words[0] == "rm", result.out

        def read_pin(self, project):
            lock = self.folders[project] / "sparkserve.lock"
            pins = tomllib.loads(lock.read_text()).get("pins", {}) if lock.exists() else {}
            return pins.get(REPO, {}).get("files", {})

        @rule(project=PROJECTS)
        def add(self, project):
            self.do(project, "add", REPO, "--name", "chat", *SPARK)
            self.do(project, "pin")

        @rule(project=PROJECTS, commit=st.sampled_from(commits))
        def update(self, project, commit):
            self.do(project, "pin", REPO)
            hub.heads[REPO] = commit
            self.do(project, "pin", "--update", "--yes", REPO, *SPARK)

        @rule(project=PROJECTS)
        def pull(self, project):
            self.do(project, "pin", REPO)
            weights = [file for name, file in self.read_pin(project).items() if name.endswith(".safetensors")]
            hub.sent.clear()
            self.do(project, "pull", REPO)
            assert weight_bytes(hub) <= sum(file["size"] for file in weights if file["hash"] not in self.owed)
            self.do(project, "verify", REPO, "--hash")

        @rule(project=PROJECTS, move=st.sampled_from([Path.rename, shutil.copy]))
        def move(self, project, move):
            """Within a disk or to another, and sparkserve is not told."""
            old, self.folders[project] = self.folders[project], Path(tempfile.mkdtemp(dir=self.top))
            for path in list(old.iterdir()):
                move(path, self.folders[project] / path.name)
            shutil.rmtree(old)

        @rule(project=st.sampled_from(["a", "b", "neither"]), name=st.sampled_from(["chat", REPO]))
        def rm(self, project, name):
            self.do(project, "rm", name, "--yes")

        @rule(project=st.sampled_from(["a", "b", "neither"]))
        def prune(self, project):
            self.do(project, "prune", "--yes")

        @invariant()
        def nothing_needed_is_lost(self):
            needed = {file["hash"] for project in self.folders for file in self.read_pin(project).values()}
            here = {path.name for path in cache.locate_repo(REPO).glob("blobs/*")}
            assert self.owed & needed <= here
            self.owed = needed & here

        def teardown(self):
            """Once the projects are said to be gone, nothing is left behind."""
            if hasattr(self, "top"):
                self.prune("neither")
                self.nothing_needed_is_lost()
                for folder in self.folders.values():
                    shutil.rmtree(folder)
                self.do("neither", "prune", "--forget", self.top, "--yes")
                assert survey(cache.locate_root()) == {}

    # So few histories are drawn that the two likeliest to lose files are given too.
    for step in (lambda history: history.update("a", commits[1]), lambda history: history.move("a", shutil.copy)):
        history = History()
        history.begin("a")
        history.nothing_needed_is_lost()
        step(history)
        history.teardown()
    quick = settings(max_examples=10, stateful_step_count=8, phases=[Phase.generate])
    run_state_machine_as_test(History, settings=quick)
