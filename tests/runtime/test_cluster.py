"""Plans and files for several machines, and the choices that `up --hosts` makes. tests/full has the real ssh."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sparkserve.core.errors import SparkserveError
from sparkserve.resolve import plans
from sparkserve.runtime.cluster import network, ranks, ssh, survey
from sparkserve.runtime.cluster.network import Interface
from support.engines import is_alive, wait_for
from support.projects import make_options

SPARKS = ("--hardware", "dgx-spark", "--nodes", "2")
LINK = {"NCCL_SOCKET_IFNAME": "eth7", "GLOO_SOCKET_IFNAME": "eth7", "VLLM_HOST_IP": "192.0.2.2"}


def spark(n, port="f1"):
    return [
        Interface("docker0", "172.17.0.1/255.255.0.0", 400_000),
        Interface("enP7s7", f"192.0.2.{n}/255.255.255.0", 10_000),
        Interface(f"enP2p1s0{port}", f"198.51.100.{n}/255.255.255.0", 200_000, [f"roceP2p1s0{port}"]),
        Interface(f"enp1s0{port}", f"203.0.113.{n}/255.255.255.0", 200_000, [f"rocep1s0{port}"]),
    ]


@pytest.mark.parametrize(("engine", "meeting"), [("vllm", "--master-addr HEAD"), ("sglang", "-addr HEAD:29501")])
def test_plan_has_a_command_for_each_node(cli, model, engine, meeting):
    words = ("plan", model(), *SPARKS, "--engine", engine)
    plan = cli(*words, "--json", "--", "--host", "192.0.2.1").json
    first, second = (" ".join(node["argv"]) for node in plan["nodes"])
    assert plan["argv"] == plan["nodes"][0]["argv"]
    for rank, line in enumerate((first, second)):
        assert all(part in line for part in (f"--node-rank {rank}", meeting, "--nnodes 2"))
        assert ("--headless" in line) == (engine == "vllm" and rank == 1)
        assert ("192.0.2.1" in line) == (rank == 0)
    assert "# Node 1" in cli(*words).out


def test_a_rank_that_the_user_gives_is_one_command(cli, model):
    plan = cli("plan", model(), *SPARKS, "--json", "--", "--node-rank", "1", "--master-addr", "a").json
    assert "nodes" not in plan
    assert "HEAD" not in plan["argv"]


def test_each_emitted_script_starts_its_own_rank(cli, model, child_engine, children):
    assert cli("emit", "shell", model(), "--engine-path", child_engine, "--nodes", "2", "-o", "out").code == 0
    env = os.environ | LINK | {"CHILD_CRASH": os.devnull}
    assert b"SPARKSERVE_HEAD" in subprocess.run("out/tiny-node1.sh", env=env, capture_output=True).stderr
    for rank in (0, 1):
        subprocess.run(f"out/tiny-node{rank}.sh", env=env | {"SPARKSERVE_HEAD": "192.0.2.1"}, capture_output=True)
        assert f"--node-rank {rank} --master-addr 192.0.2.1" in " ".join(children()[rank]["argv"])


def test_only_the_first_unit_waits_for_the_api(cli, model):
    files = cli("emit", "systemd", model(), *SPARKS, "--engine", "sglang", "--json").json["files"]
    assert [each["name"] for each in files] == [f"sparkserve-tiny-node{rank}.service" for rank in (0, 1)]
    assert ["/health" in each["text"] for each in files] == [True, False]
    for each in files:
        assert "--dist-init-addr ${SPARKSERVE_HEAD}:29501" in each["text"]
        assert "Conflicts" not in each["text"]


def test_containers_share_the_hosts_network(cli, model):
    words = ("emit", "docker", model(), *SPARKS, "--env", "GLOO_SOCKET_IFNAME=eth7", "--json")
    for each in cli(*words).json["files"]:
        wanted = ("--network host", "/dev/infiniband", "-e NCCL_SOCKET_IFNAME", "-e GLOO_SOCKET_IFNAME=eth7")
        assert all(part in each["text"] for part in (*wanted, "--host 127.0.0.1"))
        assert not any(part in each["text"] for part in (" -p ", "${GLOO_SOCKET_IFNAME"))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["up", "M", "--nodes", "2"], "--hosts A,B"),
        (["up", "M", "--hosts", "a"], "two or more"),
        (["up", "M", "--hosts", "a,a"], "two or more"),
        (["up", "M", "--hosts", "a,-oProxyCommand=x"], "is not a host"),
        (["up", "M", "--hosts", "a,b", "--exec"], "neither"),
        (["plan", "M", "--nodes", "2", "--together"], "planned alone"),
        (["emit", "compose", "M", "--nodes", "2"], "is for one"),
        (["emit", "shell", "M", "--nodes", "2", "--guard"], "up --hosts"),
        (["emit", "systemd", "M", "--nodes", "2", "--install"], "copy each to its node"),
    ],
)
def test_refusals(cli, model, words, said):
    result = cli(*(model() if word == "M" else word for word in words), "--hardware", "dgx-spark")
    assert result.code == 2
    assert said in result.err


def test_the_link_of_two_sparks_is_their_cable_with_both_of_its_devices():
    ends = network.choose_fastest_link({"a": spark(1), "b": spark(2, "f0")})
    assert [(end.name, end.ip) for end in ends] == [("enp1s0f1", "203.0.113.1"), ("enp1s0f0", "203.0.113.2")]
    assert ends[1].rdma == ["rocep1s0f0", "roceP2p1s0f0"]


@pytest.mark.parametrize("wanted", ["enP7", "=enP7s7,eth0", "^enp,enP2"])
def test_the_users_interface_decides_the_link(wanted):
    assert network.choose_fastest_link({"a": spark(1), "b": spark(2)}, wanted)[1].ip == "192.0.2.2"


def test_dockers_bridge_joins_nothing():
    with pytest.raises(SparkserveError, match=r"b has docker0 \(172.17.0.1\)"):
        network.choose_fastest_link({"a": spark(1), "b": spark(2)[:1]})


def test_a_nodes_gpus_must_be_the_same_and_its_fullest_counts(model):
    plan = plans.plan_model(str(model()), make_options(hardware="h100", gpus=2)).plan
    plan = replace(plan, facts=replace(plan.facts, machine=replace(plan.facts.machine, detected=True)))
    ours = {"gpus": [["0", "H100", "80000"], ["1", "H100", "80000"]]}
    theirs = {"gpus": [["0", "H100", "70000"], ["1", "H100", "500"], ["2", "T4", "1"]]}
    assert survey.measure_free_bytes(plan, "b", theirs, ours) == 500 * 2**20
    with pytest.raises(SparkserveError, match="The node b has no GPU"):
        survey.measure_free_bytes(plan, "b", {"gpus": []}, ours)


def test_a_follower_needs_no_sparkserve_and_stops_its_rank_when_the_leader_falls_silent():
    job = {"argv": ["sleep", "60"], "env": {}, "path": [], "grace": 8, "floor": 1, "stop_command": [], "secrets": []}
    text = (
        ssh.pack_program(ranks.FOLLOWER, "main")
        + json.dumps(job | {"log": "", "ending_file": "", "silence": 0.3})
        + "\n"
    )
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["sh", "-c", ssh.build_argv("b")[-1]], env=env, **pipes) as follower:
        follower.stdin.write(text)
        follower.stdin.flush()  # and it stays open, as over a cut cable
        wait_for(lambda: follower.poll() is not None, 20)
        said = {key: value for line in follower.stdout for key, value in json.loads(line).items()}
    assert said["ended"] == "stopped"
    assert not is_alive(said["pid"])
