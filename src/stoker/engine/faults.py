"""What a request is told when its own work raises an exception."""

from __future__ import annotations

import logging

from stoker.errors import StokerError


def blame(work: str, fault: BaseException) -> str:
    """The request's error. An exception that nobody foresaw is logged, with its traceback.

    Callers catch `BaseException`, since that is what a panic in a Rust library is.
    """
    if isinstance(fault, StokerError):
        return str(fault)
    logging.getLogger("stoker").error("A request has failed in %s.", work, exc_info=fault)
    return f"The request has failed in {work}: {fault!r:.400}"
