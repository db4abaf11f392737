"""What the gateway serves for its page. tests/full/test_page.py has the page itself."""

import threading
from pathlib import Path

from sparkserve.core import events as progress_events
from sparkserve.gateway.progress import Progress
from sparkserve.store import servers
from support import repos
from support.engines import wait_for

NO_WAIT = {"Prefer": "respond-async"}


def read_model(gateway):
    return gateway.read_status()["models"][0]


def test_the_pages_files_and_no_others(serve):
    http = serve(a={}).http
    assert "script-src 'self';" in http.get("/").headers["Content-Security-Policy"]
    assert http.get("/page/main.js").headers["Content-Type"].startswith("text/javascript")
    assert {http.get(f"/page/{name}").status_code for name in ("..%2ffiles.py", "files.py", "x/main.js")} == {404}
    asked = ("model=a", "model=../a", "run=failed", "run=1", "after=-1", "")
    assert [http.get(f"/logs?{query}").status_code for query in asked] == [404, 404, 404, 400, 400, 200]


def test_a_failure_is_dated_and_its_whole_log_outlives_later_runs(serve):
    (fault := Path("fault").resolve()).touch()
    gateway = serve(a={"env": {"CHILD_FAIL_WHILE": str(fault), "CHILD_SAY": "first " + "x" * 9000}})
    assert gateway.ask("a").status_code == 503
    failure = read_model(gateway)["last_failure"]
    assert (failure["is_mended"], failure["has_log"]) == (False, True)
    fault.unlink()
    for _ in range(2):
        assert gateway.http.post("/restart", json={"model": "a"}).is_success
    assert read_model(gateway)["last_failure"] == failure | {"is_mended": True}
    logs = {run: gateway.http.get(f"/logs?model=a&run={run}") for run in ("failed", "previous", "latest")}
    assert [run for run, log in logs.items() if "OutOfMemoryError" in log.text] == ["failed"]
    assert "first x" in logs["failed"].text

    with servers.locate_log("a").open("a") as log:
        log.write("more\n")
    follow = {run: gateway.http.get(f"/logs?model=a&after={logs[run].headers['X-Log-Next']}") for run in logs}
    assert follow["latest"].text == "more\n"
    assert follow["previous"].headers["X-Log-Start"] == "0"


def test_a_load_that_nobody_waits_for_shows_its_download_and_can_be_cancelled(hub, serve):
    repos.publish(hub)
    repos.hold_back_weights(hub, gate := threading.Event())
    gateway = serve(a={"model": repos.REPO})
    assert {gateway.http.post("/load", json={"model": "a"}, headers=NO_WAIT).status_code for _ in range(5)} == {202}
    wait_for(lambda: (read_model(gateway)["progress"] or {}).get("total_bytes"))
    assert read_model(gateway)["queued"] == 1
    gateway.http.post("/unload", json={"model": "a"}, headers=NO_WAIT)
    wait_for(lambda: read_model(gateway)["state"] == "stopped")
    gate.set()


def test_progress_counts_the_current_transfer():
    progress = Progress()
    for total, counts in ((50, [50]), (100, [10, 20])):
        for event in (progress_events.TransferBegan("", total), *map(progress_events.Transferred, counts)):
            progress.follow(event)
    assert (progress.describe()["done_bytes"], progress.describe()["total_bytes"]) == (30, 100)
