"""Shows a plan for several machines, with a command for each."""

from collections.abc import Iterator

from sparkserve.cli import output, plan_view
from sparkserve.resolve import spread
from sparkserve.resolve.lineup import Member


def lines(member: Member) -> Iterator[str]:
    yield from plan_view.summary(member.plan)
    if member.plan.verdict != "no":
        yield from ["", *plan_view.decisions(member.plan)]
        for rank, command in enumerate(spread.commands(member)):
            yield from [
                "",
                f"  # Node {rank}{', which serves the API' * (not rank)}",
                *plan_view.command_lines(command),
            ]
    yield from ["", *output.finding_lines(spread.findings(member))]
