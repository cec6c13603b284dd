"""tokenmill: from raw text or token shards to a Hub-ready language model."""

from collections.abc import Iterator
from contextlib import contextmanager

__version__ = "0.2.0"


class InputError(ValueError):
    """Something the user gave cannot be used.

    The message names the cause and the fix; commands exit with status 2.
    """


class RunFailed(RuntimeError):
    """Work on valid input cannot go on.

    The message says why, and what is kept; commands exit with status 1.
    """


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of an optional package."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the {extra} extra ({error}): pip install 'tokenmill[{extra}]'"
        ) from error
