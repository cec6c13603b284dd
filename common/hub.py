"""Files on the Hugging Face Hub, named by hf:// paths or by a model's id."""

import os
import re
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.common.terminal import progress_bar

HUB = "hf://"


@cache
def model_files(name: str, patterns: tuple[str, ...]) -> Path:
    """The folder with a Hub model's files that match. The Hub is asked once in a process."""
    return Path(_snapshot(name, allow_patterns=list(patterns)))


def download(url: str) -> str:
    """Fetch hf://[datasets/]OWNER/NAME[@REVISION][/PATH] into the Hub's cache, and give the same
    path there.
    """
    match = re.fullmatch(r"hf://(datasets/)?([^/@]+/[^/@]+)(?:@([^/]+))?/?(.*)", url)
    if match is None:
        raise InputError(
            f"{url} is no Hub path. Write it as hf://datasets/OWNER/NAME[@REVISION]/PATH."
        )
    is_dataset, repository, revision, inner = match.groups()
    stem = re.sub(r"\.(bin|idx|ds)$", "", inner.rstrip("/"))  # a shard needs its index too
    try:
        root = _snapshot(
            repository,
            repo_type="dataset" if is_dataset else "model",
            revision=revision,
            allow_patterns=[stem, f"{stem}.*", f"{stem}/*"] if inner else None,
        )
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        raise InputError(
            f"{url} cannot be fetched: {error}\nCheck the name, the network and `hf auth login`."
        ) from error
    return os.path.join(root, inner)


def _snapshot(repository: str, **options: Any) -> str:
    """`snapshot_download` with one bar, which appears only if there are bytes to fetch.

    The client's own draws three, even when every file is in the cache.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled
    from tqdm import tqdm

    with ExitStack() as stack:

        @cache
        def shared_bar() -> Any:
            show = not are_progress_bars_disabled()
            return stack.enter_context(progress_bar(f"Downloading {repository}", show=show))

        class HubProgress(tqdm):
            """Draws nothing itself."""

            furthest = 0  # the client counts bytes both as they arrive and as they are written

            def __init__(self, *arguments: Any, **settings: Any) -> None:
                super().__init__(*arguments, **settings | {"leave": False})

            def display(self, *_: Any, **__: Any) -> None:
                if self.unit == "B" and self.total:
                    HubProgress.furthest = max(HubProgress.furthest, self.n)
                    shared_bar()(completed=HubProgress.furthest, total=self.total)

        return snapshot_download(repository, tqdm_class=HubProgress, **options)
