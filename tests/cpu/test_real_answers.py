import pytest

from support.commands import run

pytestmark = pytest.mark.cpu_engine


def test_the_test_model_passes(cpu_server):
    assert cpu_server["output_check"]["verdict"] == "passed"
    assert [finding for finding in cpu_server["findings"] if finding["level"] != "note"] == []


def test_doctor_agrees(cpu_server):
    result = run("doctor", "--url", f"{cpu_server['url']}/v1", "--json")
    assert (result.code, result.json["output_check"]["verdict"]) == (0, "passed")


def test_its_log_raises_no_alarm(cpu_server):
    assert run("diagnose", "--json", env=cpu_server["environment"]).codes == []
