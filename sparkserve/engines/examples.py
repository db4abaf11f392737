"""A small request for each task: the first that a server is sent, and the one that its `curl` line shows."""

from dataclasses import dataclass
from typing import Any

from sparkserve.core.checkpoint import Task
from sparkserve.core.plan import Facts
from sparkserve.engines import routes

QUESTION = "What is the capital of France?"
APT_TEXT = "Paris is the capital of France."
STRAY_TEXT = "Knead the dough, and let it rise for an hour."


@dataclass(frozen=True)
class Example:
    task: Task
    route: str
    body: dict[str, Any]

    @property
    def uploads_audio(self) -> bool:
        """Return True if the request is a form that uploads audio, with `body` for its other fields."""
        return self.task == "transcribe"


_BY_TASK: dict[Task, tuple[str, dict[str, Any]]] = {
    "generate": (routes.CHAT, {"messages": [{"role": "user", "content": QUESTION}]}),
    "embed": (routes.EMBEDDINGS, {"input": QUESTION}),
    "rerank": (routes.RERANK, {"query": QUESTION, "documents": [STRAY_TEXT, APT_TEXT]}),
    "classify": (routes.CLASSIFY, {"input": APT_TEXT}),
    "transcribe": (routes.TRANSCRIPTIONS, {}),
}


def build_usual_example(task: Task, model: str) -> Example:
    """Return the sample request for a task, for a server of which nothing else is known."""
    route, body = _BY_TASK[task]
    return Example(task, route, {"model": model, **body})


def build_example(facts: Facts, model: str) -> Example:
    """Return the sample request that suits a checkpoint and its engine."""
    checkpoint, names = facts.checkpoint, facts.engine.traits.tasks
    usual = build_usual_example(checkpoint.task, model)
    if checkpoint.task == "generate" and not checkpoint.chat_template:
        return Example("generate", routes.COMPLETIONS, {"model": model, "prompt": "The capital of France is"})
    if checkpoint.task == "classify":
        by_token = checkpoint.architecture.endswith(("TokenClassification", "RewardModel"))
        return Example("classify", names.token_route if by_token else names.classify_route, usual.body)
    return usual


def name_adapters(facts: Facts, model: str) -> list[str]:
    """Return, for each adapter, the model name that a request gives to be answered by it."""
    pattern = facts.engine.traits.adapters.request_name
    return [pattern.format(model=model, adapter=adapter.name) for adapter in facts.adapters]
