"""Real text that every user has: the source of Python's standard library."""

import sysconfig
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.paths import files_under

# Other people's packages, tests that not every install has, and tables of code points.
LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def standard_library() -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    tops = [path for path in sorted(root.iterdir()) if path.name not in LEFT_OUT]
    files = [
        file
        for top in tops
        for file in (files_under(top) if top.is_dir() else [top])
        if file.suffix == ".py"
    ]
    modules = [
        file.read_text("utf-8", "replace")
        for file in files
        if not LEFT_OUT & set(file.relative_to(root).parts)
    ]
    if not modules:
        raise InputError(
            f"This Python keeps no source files in {root}. Follow the README with text of your own."
        )
    return modules
