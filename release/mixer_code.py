"""The code of a plug-in's mixers, as files that a model folder can hold.

Only the mixer's class travels, with what it needs of its module. The plug-in's other code, such as
a callback with a key in it, stays behind. Its imports from `tokenmill.modeling` become imports from
the folder's own files.
"""

import ast
import functools
import importlib.util
import inspect
import re
import symtable
import sys
from collections.abc import Iterator
from pathlib import Path

from tokenmill import InputError
from tokenmill.modeling import TokenmillConfig
from tokenmill.modeling.architecture import NOT_RECURRENT
from tokenmill.modeling.recurrent import Recurrent

MODELING = "tokenmill.modeling"
ENTRY = "modeling_tokenmill.py"
Definition = ast.FunctionDef | ast.ClassDef


def mixer_files(config: TokenmillConfig) -> dict[str, str]:
    """The source by module name.

    Raises InputError for a mixer that could not be loaded from those alone.
    """
    files = {}
    for kind in sorted(set(config.mixers) - set(NOT_RECURRENT)):
        mixer: type = Recurrent.named(kind)
        if not mixer.__module__.startswith(f"{MODELING}."):
            files["mixer_" + re.sub(r"\W", "_", kind)] = _standalone_source(mixer)
    return files


def write_mixers(folder: Path, config: TokenmillConfig) -> None:
    """Call once the model's own code is there.

    Transformers loads a folder's file only if another imports it.
    """
    for module, source in mixer_files(config).items():
        (folder / f"{module}.py").write_text(source, "utf-8")
        with (folder / ENTRY).open("a", encoding="utf-8") as entry:
            entry.write(f"\nfrom .{module} import __name__ as _  # registers a plug-in's mixer\n")


@functools.cache  # so that all of a launch's checkpoints hold the code that it began with
def _standalone_source(mixer: type) -> str:
    file = getattr(sys.modules.get(mixer.__module__), "__file__", None)
    if file is None or "." in mixer.__qualname__:
        raise _cannot_travel(mixer, "it is not defined at the top level of a file")
    source = inspect.getsource(sys.modules[mixer.__module__])
    statements = ast.parse(source).body
    needed = _needed_names(statements, mixer.__name__)

    lines = source.split("\n")
    parts: list[str] = []
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            parts += _imports(statement, needed, mixer)
        elif _names_set_by(statement) & needed:
            _check_inner_imports(statement, mixer)
            decorators = getattr(statement, "decorator_list", [])
            first_line = min(node.lineno for node in [statement, *decorators])
            parts += ["", *lines[first_line - 1 : statement.end_lineno], ""]
    return "\n".join(parts)


def _needed_names(statements: list[ast.stmt], name: str) -> set[str]:
    """The module's names that a class uses, directly or through others."""
    needed = {name}
    while True:
        relevant = [statement for statement in statements if _names_set_by(statement) & needed]
        used = {name for statement in relevant for name in _globals_in(statement)}
        if used <= needed:
            return needed
        needed |= used


def _globals_in(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return  # needing one name of an import does not make its other names needed
    top = symtable.symtable(ast.unparse(statement), "plug-in", "exec")
    yield from top.get_identifiers()
    scopes = top.get_children()
    for scope in scopes:  # the list grows as nested scopes are found
        scopes += scope.get_children()
        yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())


def _names_set_by(statement: ast.AST) -> set[str]:
    """The names that a statement binds or changes.

    That is TABLE for `TABLE = ...`, `TABLE[0] = ...` and `TABLE.update(...)` alike.
    """
    if isinstance(statement, Definition):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {_bound_by(statement)}
    if isinstance(statement, ast.Expr):
        call = statement.value
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            return _owner_of(call.func.value)  # a method may change its object
        return set()
    is_target = isinstance(getattr(statement, "ctx", None), ast.Store)
    if is_target and not isinstance(statement, ast.Tuple | ast.List):
        return _owner_of(statement)
    if isinstance(statement, ast.comprehension):  # whose variables are its own
        return set()
    return {name for child in ast.iter_child_nodes(statement) for name in _names_set_by(child)}


def _owner_of(node: ast.AST) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _imports(
    statement: ast.Import | ast.ImportFrom, needed: set[str], mixer: type
) -> Iterator[str]:
    for alias in statement.names:
        is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
        if not (is_future or alias.name == "*" or _bound_by(alias) in needed):
            continue
        if isinstance(statement, ast.Import):
            _require_installable(alias.name, mixer)
            yield f"import {ast.unparse(alias)}"
            continue
        module = "." * statement.level + (statement.module or "")
        if module == MODELING and alias.name == "TokenmillConfig":
            module = ".configuration_tokenmill"
        elif module.startswith(f"{MODELING}."):
            module = module.removeprefix(MODELING)
        else:
            _require_installable(module, mixer)
        yield f"from {module} import {ast.unparse(alias)}"


def _check_inner_imports(statement: ast.stmt, mixer: type) -> None:
    """These are copied as they are."""
    for node in ast.walk(statement):
        if isinstance(node, ast.ImportFrom):
            _require_installable("." * node.level + (node.module or ""), mixer)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                _require_installable(alias.name, mixer)


def _require_installable(module: str, mixer: type) -> None:
    """A stranger can install a library, but has neither tokenmill nor the plug-in's siblings."""
    package = module.partition(".")[0]
    if package in ("", "tokenmill", mixer.__module__.partition(".")[0]):
        raise _cannot_travel(mixer, f"it imports {module}")
    spec = importlib.util.find_spec(package)
    is_beside = (
        spec and spec.origin and Path(spec.origin).parent == Path(inspect.getfile(mixer)).parent
    )
    if is_beside and package not in sys.stdlib_module_names:
        raise _cannot_travel(mixer, f"it imports {module}")


def _cannot_travel(mixer: type, reason: str) -> InputError:
    return InputError(
        f"The code of the mixer {mixer.__name__} cannot travel with a checkpoint, since {reason}. "
        "Define it, with all that it needs, in one file. At its top, that may import libraries, "
        f"and `from {MODELING}.MODULE import NAME`."
    )
