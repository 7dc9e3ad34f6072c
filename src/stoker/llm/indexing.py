"""Says which of several prompts an error is about."""

from collections.abc import Iterator
from contextlib import contextmanager

from stoker.errors import RequestError


@contextmanager
def at_index(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        where = f" (At index {index}.)" if count > 1 else ""
        raise RequestError(f"{error}{where}", error.param) from None
