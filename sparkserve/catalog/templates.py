"""Renders the Jinja templates. One of the same name in the user's config folder is used instead."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any

from sparkserve.catalog import folders
from sparkserve.core.errors import InputError


def render(name: str, filters: Mapping[str, Callable[..., str]] | None = None, /, **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(
            [folders.locate_user_folder("templates"), folders.locate_shipped("templates")], "utf-8-sig"
        ),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        autoescape=name.endswith(".html"),
    )
    environment.filters |= {"shell": shlex.quote, **(filters or {})}
    try:
        return environment.get_template(f"{name}.j2").render(values)
    except (jinja2.TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        own = folders.locate_user_folder("templates") / f"{name}.j2"
        raise InputError(f"The template {name}.j2 failed: {error}.", f"Correct or remove {own}.") from None
