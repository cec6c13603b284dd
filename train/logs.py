"""Where messages go: the terminal, and a run's train.log. And how bad input ends a command."""

import errno
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from tokenmill import InputError, RunFailed
from tokenmill.data.display import inert, without_secrets
from tokenmill.data.progress import Terminal, stderr

# By the system's error: the exit status, and what to do.
FIXES: dict[int | None, tuple[int, str]] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), (1, "Free some space, then run the same command.")),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), (2, "Get the permission, or choose another path.")),
    **dict.fromkeys(
        (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP),
        (2, "Choose another path."),
    ),
}


class Messages(logging.Handler):
    """Says each thing once, on the main rank. Lines wait for the file until the run has a folder.

    Another rank says its errors at once, since the main one may hang. Its warnings wait for `share`.
    """

    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self.terminal = terminal
        self.file: Path | None = None
        self.unwritten: list[str] = []
        self.warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text, rank = record.getMessage(), int(os.environ.get("RANK", 0))
        if record.levelno >= logging.ERROR:
            self._say(f"Error on rank {rank}: {text}" if rank else f"Error: {text}", "red")
        elif record.levelno < logging.WARNING:
            if rank == 0:
                self._say(text)
        elif text not in self.warned:
            self.warned.add(text)
            if rank == 0:
                self._say(f"Note: {text}", "yellow")

    def share(self, gather: Callable[[set[str]], list[set[str]]]) -> None:
        """All ranks call this together. The main one says what only others have warned of."""
        with self.lock:  # type: ignore[union-attr]
            own = set(self.warned)
        for rank, warnings in enumerate(gather(own)):
            for text in sorted(warnings - self.warned):
                self.warned.add(text)
                if not int(os.environ.get("RANK", 0)):
                    self._say(f"Note from rank {rank}: {text}", "yellow")

    def _say(self, text: str, style: str | None = None) -> None:
        self.terminal.print(text, style=style)
        self.unwritten.append(f"{datetime.now():%Y-%m-%d %H:%M:%S}  {inert(without_secrets(text))}\n")
        if self.file:
            with suppress(OSError), self.file.open("a", encoding="utf-8") as file:
                file.writelines(self.unwritten)  # on a full disk, they wait for the next try
                file.flush()
                self.unwritten.clear()


@contextmanager
def messages_to(terminal: Terminal) -> Iterator[Messages]:
    """Show tokenmill's log for the length of the block, in place of whatever showed it before."""
    logger, handler = logging.getLogger("tokenmill"), Messages(terminal)
    earlier = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        yield handler
    finally:
        logger.handlers, level, logger.propagate = earlier
        logger.setLevel(level)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def quieten_libraries() -> None:
    """Transformers imports torchao and DeepSpeed wherever they are installed, and they warn of what is not used."""
    for name in ("torchao", "torch.utils._pytree", "DeepSpeed"):
        logging.getLogger(name).addFilter(_is_error)


@contextmanager
def exit_on_errors() -> Iterator[None]:
    """For commands: status 2 for bad input and 1 for a run that failed, with the message and no traceback."""
    if not stderr.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    quieten_libraries()
    try:
        yield
    except (InputError, RunFailed) as error:
        stderr.print(f"Error: {error}", style="red")
        sys.exit(1 if isinstance(error, RunFailed) else 2)
    except OSError as error:
        status, fix = FIXES.get(error.errno, (1, "Check the disk, then run the same command."))
        stderr.print(f"Error: {error}. {fix}", style="red")
        sys.exit(status)
