"""Files on the Hugging Face Hub, named by hf:// paths."""

import os
import re

from tokenmill import InputError

HUB = "hf://"


def download(url: str) -> str:
    """Fetch hf://[datasets/]OWNER/NAME[@REVISION][/PATH] into the Hub's cache, and give the same
    path there.
    """
    from huggingface_hub import snapshot_download

    match = re.fullmatch(r"hf://(datasets/)?([^/@]+/[^/@]+)(?:@([^/]+))?/?(.*)", url)
    if match is None:
        raise InputError(
            f"{url} is no Hub path. Write it as hf://datasets/OWNER/NAME[@REVISION]/PATH."
        )
    is_dataset, repository, revision, inner = match.groups()
    stem = re.sub(r"\.(bin|idx|ds)$", "", inner.rstrip("/"))  # a shard needs its index too
    try:
        root = snapshot_download(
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
