"""The progress bar of every long job, and the terminal that it shares with the log."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from tokenmill.common.display import inert, without_secrets
from tokenmill.common.patching import replaced


class _Forgiving:
    """A stream whose loss, as when an SSH connection drops, does not end the job."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        try:
            self.stream.write(text)
        except OSError:
            self._send_nowhere()

    def flush(self) -> None:
        try:
            self.stream.flush()
        except OSError:
            self._send_nowhere()

    def _send_nowhere(self) -> None:
        """By the descriptor, so that other writers and Python's last flush are spared the error
        too.
        """
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self.stream.fileno())


class Terminal(Console):
    """A console that outlives its connection, and shows no secret."""

    @property  # type: ignore[misc]
    def file(self) -> Any:
        return _Forgiving(super().file)

    def render_str(self, text: str, **options: Any) -> Text:
        """All text comes through here, the cells of tables too."""
        return super().render_str(inert(without_secrets(text)), **options)


# Markup is off: paths and samples are the user's text.
stdout = Terminal(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Terminal(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


@contextlib.contextmanager
def progress_bar(
    label: str, terminal: Terminal = stderr, show: bool = True
) -> Iterator[Callable[..., None]]:
    """Gives `update(completed=, total=, note=)`. It draws only on a terminal."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(24),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=terminal,
        transient=True,
        refresh_per_second=4,
        disable=not (show and terminal.is_terminal),
    )
    with bar:
        task = bar.add_task(inert(label), total=None, note="")
        yield lambda **fields: bar.update(task, **fields)


@contextlib.contextmanager
def without_library_bars() -> Iterator[None]:
    """Some libraries draw tqdm's bars for steps of a millisecond, into log files too, with no way
    to turn them off.
    """
    from tqdm import tqdm

    start = tqdm.__init__

    def start_disabled(*arguments: Any, **options: Any) -> None:
        start(*arguments, **options | {"disable": True})

    with replaced(tqdm, __init__=start_disabled):
        yield
