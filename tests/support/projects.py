"""The project of a test's own folder, and options in it."""

from sparkserve.core.options import Options
from sparkserve.store.config_search import find_current_project as here


def make_options(**written):
    return Options.parse(written, here())
