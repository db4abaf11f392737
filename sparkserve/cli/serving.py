"""What `up` does with its plans: provide for them, start them in turn, and stay until they end."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from sparkserve.cli import lineup_view, output, plan_view, providing, ready_view, starting
from sparkserve.cli.starting import Manner, Started
from sparkserve.core.finding import Finding, by_weight
from sparkserve.resolve import lineup, plans, reports, sites
from sparkserve.resolve.lineup import Member
from sparkserve.resolve.together import divide, in_turn
from sparkserve.runtime import launch, supervisor


def serve(alone: Sequence[Member], manner: Manner, *, together: bool, become: bool, yes: bool) -> None:
    """`alone` has each model's plan for the whole machine."""
    alone = [Member(each.options, starting.settled(each.plan, each.options)) for each in _on_own_ports(alone)]
    members = _accepted(divide(alone), manner, together)
    for member in members:  # a taken name or port should not wait for a download
        launch.prepare(member.plan, member.options)
    waited = sum(providing.for_start(member.plan, member.options, yes, manner.force) for member in members)

    with contextlib.ExitStack() as serving:
        with contextlib.ExitStack() as turn:
            if turn.enter_context(starting.turn(members[0].plan)) or waited:
                alone = [Member(each.options, plans.again(each.plan, each.options)) for each in alone]
                members = _accepted(divide(alone), manner, together)
            started: list[Started] = []
            for asked, member in zip(alone, members, strict=True):
                if started:
                    (member,) = _accepted([in_turn(member, asked.options)], manner, together)
                output.progress(*plan_view.summary(member.plan), *output.finding_lines(member.plan.findings))
                if become:
                    turn.close()
                    _become(launch.prepare(member.plan, member.options), manner)
                started.append(starting.start(serving, member.plan, member.options, manner))
        # From here on, Ctrl-C is the ordinary way to stop.
        with contextlib.suppress(KeyboardInterrupt):
            _announce(started, manner, together)
            if manner.detach:
                for each in started:
                    each.running.detach()
                return
            supervisor.wait([each.running for each in started])
    output.progress(*(f"Stopped {output.plain(each.running.server.name)}." for each in started))


def _on_own_ports(members: Sequence[Member]) -> list[Member]:
    """Of those that want the same port, as through [defaults], the later ones take the next."""
    wanted = [member.options.port for member in members]
    return [
        replace(member, options=replace(member.options, port=port)) if member.options.port else member
        for member, port in zip(members, sites.ports(wanted), strict=True)
    ]


def _accepted(members: list[Member], manner: Manner, together: bool) -> list[Member]:
    lineup_view.require_fit(members, manner.force, listed=together)
    return members


def _announce(started: Sequence[Started], manner: Manner, together: bool) -> None:
    if not together or not output.wants_json():
        for each in started:
            ready_view.show(each, manner.detach)
        return
    launches = [each.running.launch for each in started]
    models = [
        each.running.server.as_json()
        | reports.of_plan(ran.plan, ran.command)
        | {"output_check": each.report.output.as_json()}
        for each, ran in zip(started, launches, strict=True)
    ]
    findings = by_weight(
        finding for each in started for finding in (*each.running.launch.plan.findings, *each.findings)
    )
    output.result({"verdict": lineup.verdict(ran.plan for ran in launches), "models": models}, [], findings)


def _become(prepared: launch.Launch, manner: Manner) -> NoReturn:
    starting.preflight(prepared, manner)
    if prepared.floor_bytes:
        unguarded = Finding("warning", "unguarded", "With --exec there is no memory guard.", "Leave out --exec.")
        output.progress(*output.finding_lines([unguarded]))
    supervisor.become(prepared)
