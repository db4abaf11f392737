"""How a model writes tool calls and thoughts: what its template showed, and the formats that parsers read."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct

# The words of the sample conversation. The examples in profiles/formats use the same ones.
NAME, KEY, VALUE, THOUGHT, ANSWER = "NAME", "KEY", "VALUE", "THOUGHT", "ANSWER"
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")  # the amounts of reasoning that clients ask for


@dataclass(frozen=True)
class ChatSamples:
    """What a chat template wrote for the sample conversation. A part that it left out is empty."""

    offer: str = ""  # the prompt that offers a tool
    call: str = ""  # the assistant's call of it
    thought: str = ""  # an assistant's turn with a thought
    opening: str = ""  # how the prompt for the assistant's turn ends, with thinking on
    opening_off: str = ""
    switch: str = ""  # the variable that turns thinking on and off
    efforts: tuple[str, ...] = ()  # those of EFFORTS that it does not refuse
    tokens: tuple[str, ...] | None = None  # the tokenizer's added tokens that the template uses, if known
    fault: str = ""  # why the template could not be rendered


class WireFormat(Struct, frozen=True):
    """One way of writing a tool call or a thought. docs/extending.md explains each key."""

    setting: str  # tool_parser or reasoning_parser
    name: str
    example: str
    parsers: tuple[str, ...]  # of every engine, the best first
    mark: str = ""  # text that opens it; bare JSON has none
    variants: tuple[str, ...] = ()  # parsers that read it too, each made for one family
    needs_token: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()
    needs: str = ""
    reasoning: tuple[str, ...] = ()
    built_in: bool = False
    end: str = ""
    efforts: tuple[str, ...] = ()
    switches: Mapping[str, tuple[str, ...]] = {}
