"""How an error ends a command: with a message and an exit status, and with its traceback only on
request.
"""

import errno
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tokenmill import InputError, RunFailed
from tokenmill.common.logs import quieten_libraries
from tokenmill.common.terminal import stderr

DEBUG_VARIABLE = "TOKENMILL_DEBUG"
FAILED, BAD_INPUT = 1, 2

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NO_PERMISSION = (errno.EACCES, errno.EPERM, errno.EROFS)
BAD_PATH = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ENAMETOOLONG,
    errno.ELOOP,
)


@contextmanager
def exit_on_errors() -> Iterator[None]:
    """Around all that a command does."""
    if not stderr.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    quieten_libraries()
    try:
        yield
    except InputError as error:
        _exit(BAD_INPUT, str(error))
    except RunFailed as error:
        _exit(FAILED, str(error))
    except OSError as error:
        if error.errno in NO_SPACE:
            _exit(FAILED, f"{error}. Free some space, then run the same command.")
        if error.errno in NO_PERMISSION:
            _exit(BAD_INPUT, f"{error}. Get the permission, or choose another path.")
        if error.errno in BAD_PATH:
            _exit(BAD_INPUT, f"{error}. Choose another path.")
        _exit(FAILED, f"{error}. Check the disk, then run the same command.")


def _exit(status: int, message: str) -> NoReturn:
    """Call while the error is being handled."""
    if os.environ.get(DEBUG_VARIABLE, "0") not in ("", "0"):
        stderr.print(traceback.format_exc())
    stderr.print(f"Error: {message}", style="red")
    sys.exit(status)
