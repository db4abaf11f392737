"""Has the engine rewrite the reasoning efforts that a model refuses, so that a client which asks for one is served."""

from collections.abc import Iterator

from sparkserve.core.chat import EFFORTS
from sparkserve.core.plan import Decision, Facts
from sparkserve.core.settings import Settings


def choose_effort_map(facts: Facts, settings: Settings) -> Iterator[Decision]:
    """Map each refused effort to the next higher one that the model takes, or else to its highest."""
    built_in = (each for each in facts.rulebook.formats if each.efforts and settings.reasoning_parser in each.parsers)
    if wire_format := next(built_in, None):
        allowed, source = wire_format.efforts, f"the {wire_format.name} format"
    elif settings.chat_template or facts.checkpoint.task != "generate":
        return
    else:
        allowed, source = facts.checkpoint.chat.efforts, "the checkpoint's chat template"
    taken = [effort for effort in EFFORTS if effort in allowed]
    if 0 < len(taken) < len(EFFORTS):
        nearest = {
            effort: next((higher for higher in EFFORTS[rank:] if higher in taken), taken[-1])
            for rank, effort in enumerate(EFFORTS)
            if effort not in taken
        }
        why = f"It refuses a request for any reasoning effort but {', '.join(taken)}."
        yield Decision("effort_map", nearest, why, source)
