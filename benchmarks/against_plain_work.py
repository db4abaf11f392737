"""The requests of against_plain.py, and their measurement.

They are made for a model too small to follow instructions, which `bench --workload code` would need. Such a model
copies a file once the copy is begun, though it may end in a loop, and it does not keep up an edit. So an edit is two
requests: the first copies for half of the tokens, and the second goes on from there with new code.
"""

import difflib
import itertools
import random
import statistics
from dataclasses import replace

import msgspec

from sparkserve.bench import fidelity, load, prompts, traffic
from sparkserve.bench.sweep import Cell
from sparkserve.bench.traffic import Session, Turn
from sparkserve.engines import routes

PEOPLE = ("a lighthouse keeper", "two sisters", "a retired judge", "a young baker", "a night nurse", "a mapmaker")
EVENTS = ("a flood", "a lost letter", "a long winter", "a wedding", "an old debt", "a stranger at the door", "a fire")
TASKS = ("plan a bus route", "score a game of darts", "water a greenhouse", "price a used car", "seat wedding guests")
CHARACTERS_A_TOKEN = 4.2  # of a page, so that it outlasts the answer
WARM_UP_TOKENS = 24


def measure_cell(endpoint, kind, streams, repeats, tokens):
    """Every side gets the same prompts, and no prompt comes twice."""
    endpoint = replace(endpoint, route=routes.CHAT if kind == "prose" else routes.COMPLETIONS)
    chance, write = random.Random(f"{kind} {streams}"), WRITERS[kind]
    functions = deal_functions(kind, streams)
    cell = Cell(0, tokens // 2, 0, streams, turns=2) if kind == "edit" else Cell(0, tokens, 0, streams)
    load.send_at_once(endpoint, [write(chance, functions, tokens).shorten(WARM_UP_TOKENS) for _ in range(streams)])
    for _ in range(2):
        rounds = [[write(chance, functions, tokens) for _ in range(streams)] for _ in range(repeats)]
        result = load.measure_rounds(endpoint, cell, rounds)
        if not result.is_unsteady:  # it is while kernels still compile
            break
    answers = iter(timing.answer for timings in result.rounds for timing in timings)
    pairs = [(each.turns[0].text, " ".join(next(answers) for _ in each.turns)) for each in itertools.chain(*rounds)]
    return {
        "rates": result.values("output_tok_s"),
        "decode_rates": result.values("decode_tok_s"),
        "copied": traffic.measure_copied_share(pairs) or 0,
        "in_order": statistics.fmean(measure_ordered_share(*pair) for pair in pairs[:16]),
        "repeated": statistics.fmean(measure_repeated_share(*pair) for pair in pairs),
        "acceptance": result.draft_acceptance,
        "doubts": [finding.code for finding in load.find_doubts(result)],
        "samples": pairs[:2],
    }


def deal_functions(kind, streams):
    """Short ones with no prose in them. A new function is never asked for twice, so these may come round again."""
    plain = [each for each in traffic.list_functions() if len(each) < 400 and not {*"#\\"} & {*each}]
    plain = [each for each in plain if '"""' not in each and each.isascii()]
    return itertools.cycle(random.Random(f"{kind} {streams}").sample(plain, len(plain)))


def write_prose(chance, _, tokens):
    """Sampled, since a small model's greedy prose runs into loops."""
    about = f"{chance.choice(PEOPLE)} and {chance.choice(EVENTS)}"
    ask = f"Story {chance.randrange(10**6)}. Write a very long story about {about}, with much detail."
    return Session("", (Turn(ask, tokens, temperature=1),))


def write_copy(chance, functions, tokens):
    first, page = next(functions), ""
    while len(page) < tokens * CHARACTERS_A_TOKEN:
        page += f"\n\n{next(functions)}"
    name = f"module_{chance.randrange(10**6)}"
    return Session("", (Turn(f"# {name}.py\n\n{first}{page}\n\n# An exact copy of {name}.py\n\n{first}", tokens),))


def write_edit(chance, functions, tokens):
    (copy,) = write_copy(chance, functions, tokens).turns
    task = chance.choice(TASKS)
    new = f"# New in this version: a long function to {task}.\n\ndef {task.replace(' ', '_')}("
    turns = Turn(copy.text, tokens // 2), Turn(new, tokens // 2, temperature=1)
    return Session("", turns, is_conversation=True)


WRITERS = {"prose": write_prose, "copy": write_copy, "edit": write_edit}


def measure_ordered_share(prompt, answer):
    """What is copied in the prompt's own order. It is less than all that is copied where the model runs into a loop."""
    words = traffic.split_words(answer)
    blocks = difflib.SequenceMatcher(None, traffic.split_words(prompt), words, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks if block.size >= traffic.COPIED_RUN) / max(len(words), 1)


def measure_repeated_share(prompt, answer):
    """What a look-up draft could find: runs that the prompt or the answer itself has had before."""
    seen, words = set(traffic.list_runs(traffic.split_words(prompt))), traffic.split_words(answer)
    repeated = set()
    for start, run in enumerate(traffic.list_runs(words)):
        if run in seen:
            repeated.update(range(start, start + len(run)))
        seen.add(run)
    return len(repeated) / max(len(words), 1)


def measure_turns(endpoint, repeats, tokens):
    """The median waits of fresh conversations: a long first turn, and a short second. The first only warms up."""
    writer, deck, rounds = prompts.calibrate_writer(endpoint, "prose"), traffic.Deck("prose", 0), []
    for _ in range(1 + repeats):
        long, short = (writer.cut(deck.deal(6 * count), count) for count in (tokens - 128, 64))
        rounds.append(Session("", (Turn(long, 8), Turn(short, 8)), is_conversation=True).send(writer.endpoint))
    first, second = ([1000 * (each.first - each.sent) for each in turn] for turn in zip(*rounds[1:], strict=True))
    medians = {"first_ms": statistics.median(first), "second_ms": statistics.median(second)}
    return medians | {"tokens": rounds[-1][1].prompt_tokens, "all_second_ms": second}


def read_passages(endpoint):
    return msgspec.to_builtins(fidelity.read_passages(endpoint))
