import pytest

from sparkserve.bench import fidelity, subjects
from sparkserve.bench.traffic import Session, Turn

pytestmark = pytest.mark.cpu_engine


@pytest.fixture
def endpoint(cpu_server):
    return subjects.reach_url(cpu_server["url"], None).endpoint


def test_a_reading_holds_the_text_and_its_continuation(endpoint):
    reading = fidelity.parse_reading(endpoint.echo("The capital of France is Paris. The capital of Italy is", 2))
    assert "".join(reading.tokens).startswith(" capital of France is Paris. The capital of Italy is Rome")
    assert reading.top_tokens[-2:] == reading.tokens[-2:]
    assert fidelity.compare_readings([reading], [reading]).tokens == len(reading.tokens) - 2


def test_a_second_turn_carries_the_first_and_its_answer(endpoint):
    first, second = Session("", (Turn("Name a colour.", 4), Turn("Another.", 2)), is_conversation=True).send(endpoint)
    assert first.answer.strip()
    assert second.prompt_tokens > second.history_tokens == first.prompt_tokens + 4
