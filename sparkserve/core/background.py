"""Runs a slow call beside the main thread. Unlike an executor's threads, these never keep Ctrl-C or an exit waiting."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def start_call(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Start a call in a daemon thread, and return the Future of its result."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()  # so that nobody can cancel it under the thread

    def run() -> None:
        try:
            outcome.set_result(work(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


async def run_in_thread(work: Callable[[], T]) -> T:
    import asyncio  # a plan need not load it

    return await asyncio.wrap_future(start_call(work))
