"""tokenmill: from raw text or token shards to a Hub-ready language model."""

__version__ = "0.1.0"


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the fix; commands exit with status 2."""
