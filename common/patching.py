"""Stepping into another library where it offers no hook."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """For the length of the block.

    An attribute that the library has dropped raises, so no patch goes idle unseen.
    """
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Sets environment variables for the length of the block.

    Whatever the block itself sets is undone too.
    """
    earlier = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - earlier.keys():
            del os.environ[name]
        os.environ.update(earlier)
