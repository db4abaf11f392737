"""Chooses the link that joins the nodes."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sparkserve.core.errors import SparkserveError


@dataclass(frozen=True)
class Interface:
    name: str
    address: str  # with its mask
    speed: int = 0  # in Mb/s, if it is known
    rdma: Sequence[str] = ()

    @property
    def ip(self) -> str:
        return self.address.partition("/")[0]

    @property
    def subnet(self) -> str:
        return str(ipaddress.ip_interface(self.address).network)


def choose_fastest_link(nodes: Mapping[str, Sequence[Interface]], wanted: str = "") -> list[Interface]:
    """Return each node's interface on the fastest subnet that all are on.

    `wanted` is the user's own NCCL_SOCKET_IFNAME.
    """
    # NVIDIA's guide takes a Spark's enp1s0f0np0 before its twin, enP2p1s0f0np0.
    usable = [
        sorted((each for each in interfaces if _matches(each.name, wanted)), key=lambda each: each.name.swapcase())
        for interfaces in nodes.values()
    ]
    links = []
    for subnet in dict.fromkeys(each.subnet for each in usable[0]):
        ends = [next((each for each in interfaces if each.subnet == subnet), None) for interfaces in usable]
        if len({end.ip for end in ends if end}) == len(nodes):  # Docker's bridge has the same address on each
            links.append([end for end in ends if end])
    if not links:
        has = (f"{host} has {', '.join(f'{i.name} ({i.ip})' for i in own) or 'none'}" for host, own in nodes.items())
        where = f" on {wanted}" if wanted else ""
        message = f"No subnet{where} joins all the nodes: {'; '.join(has)}."
        raise SparkserveError(message, "Give each end of the cable an IPv4 address in one subnet.", code="no-link")
    best = max(links, key=_rank_link)
    # A Spark's port is two RDMA devices, and it takes both to fill the cable.
    twins = [link for link in links if _rank_link(link) == _rank_link(best)]
    return [replace(end, rdma=[name for link in twins for name in link[n].rdma]) for n, end in enumerate(best)]


def _rank_link(link: list[Interface]) -> tuple[bool, int]:
    return all(end.rdma for end in link), min(end.speed for end in link)


def _matches(name: str, wanted: str) -> bool:
    """Return True if a value of NCCL_SOCKET_IFNAME selects this interface.

    It lists prefixes, or whole names after =, to use; or after ^, to avoid.
    """
    words = tuple(wanted.lstrip("^=").split(","))
    is_listed = name in words if "=" in wanted else name.startswith(words)
    return not is_listed if wanted.startswith("^") else is_listed
