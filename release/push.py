"""Uploading an export to the Hub."""

import fnmatch
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tokenmill import InputError
from tokenmill.common.display import first_line
from tokenmill.release.card import RECORD


def check_access(repository: str, is_folder: bool) -> None:
    """Call before exporting, so that a missing login or another's model there costs nothing."""
    with _hub_errors(f"Nothing can be uploaded to {repository}"):
        validate_repo_id(repository)
        api = HfApi()
        user = api.whoami()["name"]
        name = repository if "/" in repository else f"{user}/{repository}"
        files = api.list_repo_files(name) if is_folder and api.repo_exists(name) else []
    holds_model = "config.json" in files or fnmatch.filter(files, "model*.safetensors*")
    if holds_model and RECORD not in files:
        raise InputError(
            f"{repository} holds a model that tokenmill did not upload. Name another repository."
        )


def upload(export: Path, repository: str, private: bool) -> str:
    """Creates the repository if need be, and returns the commit's address."""
    with _hub_errors(f"{export} is whole, but was not uploaded (`hf upload` tries again)"):
        api = HfApi()
        if export.is_dir():
            root = export
            files = [file for file in export.glob("[!.]*") if file.is_file()]
        else:
            root = export.parent
            files = [export]
        additions = [CommitOperationAdd(str(file.relative_to(root)), file) for file in files]
        name = api.create_repo(repository, private=private, exist_ok=True).repo_id
        # Left there, an earlier export's single file would be loaded in place of these shards.
        earlier: list[str] = []
        if export.is_dir():
            earlier = fnmatch.filter(api.list_repo_files(name), "model*.safetensors*")
        deletions = [
            CommitOperationDelete(file) for file in earlier if not (export / file).exists()
        ]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [*additions, *deletions]
        commit = api.create_commit(name, operations, commit_message="Upload with tokenmill")
        return commit.commit_url


@contextmanager
def _hub_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        cause = first_line(error)
        raise InputError(
            f"{what}: {cause}\nCheck the name, the network and `hf auth login`."
        ) from error
