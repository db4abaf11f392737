"""Refuses a request that its model's engine would refuse, before any model is loaded or evicted for it."""

from sparkserve.core.plan import Plan
from sparkserve.engines import routes
from sparkserve.gateway.bodies import Body
from sparkserve.gateway.errors import Refusal


def require_route(plan: Plan, name: str, route: str, body: Body) -> None:
    """Raise if the model is of the wrong kind for the route, or the request needs a response that nothing stored."""
    checkpoint = plan.facts.checkpoint
    if route not in (served := routes.list_served(checkpoint, plan.facts.engine.traits.tasks.served)):
        message = f"{name} does not serve {route}: its task is {checkpoint.task}. It has {', '.join(served)}."
        raise Refusal(400, "wrong-task", message)
    needs_store = route == routes.RESPONSES and any(map(body.read_field, ("previous_response_id", "background")))
    if needs_store and not _stores_responses(plan):
        raise explain_no_store(400)


def explain_no_store(status: int) -> Refusal:
    message = (
        "The gateway stores no responses, since an engine would lose them when it is unloaded. "
        "Send the whole conversation as `input`, and leave out `previous_response_id` and `background`."
    )
    return Refusal(status, "no-stored-responses", message)


def _stores_responses(plan: Plan) -> bool:
    """Return True if the user has turned the engine's own store on, or the release has no switch for it."""
    switch, table = plan.facts.engine.traits.response_store, plan.facts.release.table
    is_on = plan.given.value(switch) is not None or plan.env.get(switch, "0") != "0"
    is_able = plan.facts.engine.traits.abilities.stores_responses
    return is_able and (is_on or switch not in (*table.flags, *table.variables))
