"""What the gateway and a command that borrows its memory tell each other. All sizes are per GPU."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

SUFFIX = "-own"  # on the name of a borrower's server, where the gateway has a model of that name


class Loan(Struct, frozen=True):
    borrower: Annotated[str, Meta(min_length=1, max_length=1000)]  # for people to read, as is the next
    pid: int
    gpus: Annotated[tuple[int, ...], Meta(min_length=1)]
    memory_bytes: Annotated[int, Meta(ge=0)]
    servers: tuple[str, ...] = ()  # it lasts while one of these runs, even once its borrower has ended


class LoanTerms(Struct, frozen=True):
    """The memory that the gateway holds, by GPU, and the names that it has taken."""

    evictable: Mapping[int, int]  # a borrower can have this, beside what is free
    kept: Mapping[int, int]  # by residents and other borrowers
    names: frozenset[str]
    loans: tuple[Loan, ...]
    is_granted: bool = False  # the borrower has its loan, so what was evicted for it is free by now
