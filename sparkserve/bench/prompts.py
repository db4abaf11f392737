"""Prompts of a wanted length. They are real prose or code, since a draft cannot guess what follows random tokens."""

import functools
import inspect
import random
import re
from dataclasses import dataclass, field, replace
from importlib import import_module

from sparkserve.bench.endpoint import Endpoint, Refused
from sparkserve.core.errors import InputError
from sparkserve.engines.routes import CHAT, COMPLETIONS

_REQUESTS = {
    "prose": "\n\nExplain the text above to a beginner, at length and with examples of your own.",
    "code": "\n\nWrite thorough unit tests for the code above.",
}
_MODULES = ("argparse", "configparser", "difflib", "inspect", "logging", "mailbox", "pdb", "tarfile", "zipfile")
_SAMPLE_CHARACTERS = 1200
_CUTS = 4


@dataclass(frozen=True)
class Writer:
    """Writes prompts of a wanted length in one server's tokens."""

    endpoint: Endpoint  # as it proved to accept requests
    corpus: str
    overhead: int  # tokens of the chat template and the request
    density: float  # tokens a character
    openings: random.Random = field(default_factory=random.Random)

    def write_passage(self, tokens: int, seed: object) -> str:
        """Return a passage of about `tokens` tokens from the corpus.

        It is the same for the same seed, but for a random opening that keeps it out of the prefix cache.
        """
        text = load_corpus(self.corpus)
        start = text.find("\n", random.Random(str(seed)).randrange(len(text))) + 1
        opening = f"{self.openings.randrange(10**8):08}\n"
        return self.cut(opening + text[start:] + text * (2 * round(tokens / self.density) // len(text) + 1), tokens)

    def cut(self, text: str, tokens: int) -> str:
        """Return the text cut to about `tokens` tokens. Its opening line always stays."""
        characters, least = round(tokens / self.density), text.find("\n") + 2
        for _ in range(_CUTS):
            counted = self.endpoint.count_tokens(text[: max(characters, least)])
            if not counted or 0 <= tokens - counted <= tokens // 200:
                break
            characters = characters * tokens // counted
        return text[: max(characters, least)]

    def write_prompt(self, tokens: int, seed: object) -> str:
        return self.write_passage(max(tokens - self.overhead, 1), seed) + _choose_request(self.endpoint, self.corpus)


def calibrate_writer(endpoint: Endpoint, corpus: str) -> Writer:
    """Return a Writer for a server, learning from a few short requests what it accepts and how it counts."""
    refusals = []
    for route, extended in ((CHAT, True), (CHAT, False), (COMPLETIONS, True), (COMPLETIONS, False)):
        trying = replace(endpoint, route=route, extended=extended)
        try:
            empty = trying.complete(["." + _choose_request(trying, corpus)], 1).prompt_tokens
        except Refused as refusal:
            refusals.append(refusal)
            continue
        text = load_corpus(corpus)[:_SAMPLE_CHARACTERS] + _choose_request(trying, corpus)
        sample = trying.complete([text], 1).prompt_tokens
        return Writer(trying, corpus, empty - 1, max(sample - empty + 1, 1) / _SAMPLE_CHARACTERS)
    if task := endpoint.find_other_task():
        raise explain_other_task(endpoint.model, task)
    raise refusals[0]


def explain_other_task(model: str, task: str) -> InputError:
    message = f"{model} is made to {task}, and only generating text is measured."
    return InputError(message, "Name a model that writes text.")


def _choose_request(endpoint: Endpoint, corpus: str) -> str:
    return _REQUESTS[corpus] if endpoint.route == CHAT else ""


@functools.cache
def load_corpus(corpus: str) -> str:
    """Return Python's own manual as prose, or its library as code, so that nothing is downloaded."""
    if corpus == "code":
        return "\n".join(inspect.getsource(import_module(name)) for name in _MODULES)
    paragraphs = (each for topic in import_module("pydoc_data.topics").topics.values() for each in topic.split("\n\n"))
    prose = (" ".join(each.split()) for each in paragraphs if re.match(r"[A-Z][a-z ]", each) and len(each) > 150)
    return "\n\n".join(dict.fromkeys(prose))
