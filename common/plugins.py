"""Importing the files and modules that a user names as plug-ins.

Nothing that is stored can name one.
"""

import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from tokenmill import InputError

imported: dict[str, str] = {}  # by each plug-in as it was named, its module's name
# The module whose code is running, so that what it registers can be told from the rest.
importing: list[str] = []


def load_plugins(plugins: Iterable[str]) -> None:
    """Each is a .py file, or a module on the path.

    Its code runs once in a process, and again if its file changes.
    """
    for plugin in plugins:
        is_file = plugin.endswith(".py")
        name = _module_name_of(Path(plugin)) if is_file else plugin
        importing.append(name)
        try:
            if is_file:
                _import_file(Path(plugin), name)
            else:
                importlib.import_module(name)
        except Exception as error:  # the user's own code
            raise InputError(
                f"The plug-in {plugin} does not import: {type(error).__name__}: {error}\n"
                "Name a .py file or an installed module. TOKENMILL_DEBUG=1 shows the traceback."
            ) from error
        finally:
            importing.pop()
        imported[plugin] = name


def _module_name_of(file: Path) -> str:
    """The same on every rank, so that the plug-in's objects can travel between them, and unlike any
    package's.
    """
    if not file.is_file():
        raise InputError(f"The plug-in {file} does not exist. Put it back, or correct `plugins`.")
    stem = re.sub(r"\W", "_", file.stem)
    return f"tokenmill_plugin_{stem}_{hashlib.sha256(file.read_bytes()).hexdigest()[:8]}"


def _import_file(file: Path, name: str) -> None:
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        # Not by the loader, whose cached bytecode can miss an edit within the same second.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
