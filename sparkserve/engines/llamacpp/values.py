"""Reads the values of llama-server's flags. A reader's ValueError says what the value should be."""

import re

ALL_LAYERS = 999
NO_LIMIT_MIB = 2**30
TRUE = ("on", "enabled", "true", "1")
FALSE = ("off", "disabled", "false", "0")


def read_whole(text: str) -> int:
    """Parse a whole number that is not negative. llama.cpp would take 32k for 32, so that is refused."""
    if not re.fullmatch(r"\d{1,9}", text, re.ASCII):
        raise ValueError("a whole number in digits alone")
    return int(text)


def read_count_or_auto(text: str) -> int | None:
    return None if text == "-1" else read_whole(text) or None


def read_layers(text: str) -> int | None:
    named = {"auto": None, "-1": None, "all": ALL_LAYERS, "-2": ALL_LAYERS}
    return named[text] if text in named else read_whole(text)


def read_cache_limit(text: str) -> int:
    return NO_LIMIT_MIB if text == "-1" else read_whole(text)


def read_switch(text: str) -> str:
    """Parse on, off or auto in any of their spellings. In older releases the flag alone means on."""
    return "on" if text in (*TRUE, "") else "off" if text in FALSE else "auto"


def read_split(text: str) -> str:
    if not re.fullmatch(r"\d{1,9}(\.\d*)?([,/]\d{1,9}(\.\d*)?){0,63}", text, re.ASCII) or not list_shares(text):
        raise ValueError("a number for each GPU, such as 3,1")
    return text


def list_shares(split: str | None) -> list[float]:
    """List the shares of the GPUs that get any layers."""
    return [share for part in re.split("[,/]", split or "0") if (share := float(part))]


def read_overrides(text: str) -> dict[str, int | str]:
    """Parse KEY=TYPE:VALUE, with commas between several."""
    found = [re.fullmatch(r"([^=]+)=(int|float|bool|str):(.*)", part) for part in text.split(",")]
    if not found[0]:  # a later part may be the rest of a quoted text
        raise ValueError("KEY=TYPE:VALUE, such as qwen3.context_length=int:131072")
    return {m[1]: int(m[3]) if m[2] == "int" and re.fullmatch("[0-9]{1,9}", m[3]) else m[3] for m in found if m}


def read_places(text: str) -> str:
    if not all("=" in part for part in text.split(",")):
        raise ValueError("PATTERN=DEVICE, such as exps=CPU")
    return text
