"""What a seating means in use: who can be awake beside whom, and what each swap costs."""

from dataclasses import dataclass

from sparkserve.sharing import sleep_levels
from sparkserve.sharing.allotments import Allotment, Division
from sparkserve.sharing.evictions import choose_evictions


@dataclass(frozen=True)
class Outlook:
    beside: tuple[str, ...]  # each of these can be awake with it
    swap_seconds: dict[str, float]  # by the model that must give way to it, once both have been started before


def estimate_swaps(seating: Division, seat: Allotment) -> Outlook:
    residents = [other for other in seating.allotments.values() if other.resident and other is not seat]
    beside, swaps = [], {}
    for other in seating.allotments.values():
        if other is seat:
            continue
        awake = residents if other.resident else [other, *residents]
        if not (evictions := choose_evictions(seating.room, seat, awake, [])):
            beside.append(other.name)
            continue
        leaving = sleep_levels.estimate_cost(other, stops=evictions[0].stops).leave_seconds
        # If this one must be stopped for the other in turn, it comes back by a whole start.
        stops = any(step.stops for step in choose_evictions(seating.room, other, [seat, *residents], []))
        swaps[other.name] = round(leaving + sleep_levels.estimate_cost(seat, stops=stops).return_seconds, 1)
    return Outlook(tuple(beside), swaps)
