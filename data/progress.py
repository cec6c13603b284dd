"""The progress bar of every long job, and the terminal that it shares with the log."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from tokenmill.data.display import inert, without_secrets


class Terminal(Console):
    """A console whose loss, as when an SSH connection drops, does not end the job. It shows no secret."""

    def render_str(self, text: str, **options: Any) -> Text:
        """All text comes through here, the cells of tables too."""
        return super().render_str(inert(without_secrets(text)), **options)

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())
        self.quiet = True


# Markup is off: paths and samples are the user's text.
stdout = Terminal(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Terminal(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


@contextlib.contextmanager
def progress_bar(label: str, terminal: Terminal = stderr, show: bool = True) -> Iterator[Callable[..., None]]:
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
    """Some libraries draw tqdm's bars for steps of a millisecond, into log files too, with no way to turn them off."""
    from unittest.mock import patch

    from tqdm import tqdm

    start = tqdm.__init__
    with patch.object(tqdm, "__init__", lambda *arguments, **options: start(*arguments, **options | {"disable": True})):
        yield
