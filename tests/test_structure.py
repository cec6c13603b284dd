"""The rules of the code base, which docs/architecture.md explains."""

import ast
import functools
from collections import defaultdict

import pytest
from support import ROOT

# Each may import those before it.
PACKAGES = ["common", "modeling", "data", "release", "eval", "train", "tools", "api", "cli", "scripts"]
WITHIN_TRAIN = [
    *("choices", "compat", "callbacks", "config", "recipe_files", "distributed", "ops", "models", "inputs"),
    *("matrix_optimizer", "optim", "engines", "checkpoint", "setup", "monitor", "loop", "trainer", "pretrain"),
]
MAY_USE_PRIVATE_NAMES = ("train/compat.py", "train/engines/zero.py", "eval/compat.py", "modeling/")
ON_FAKE_TENSORS = ("scripts/rehearsal/", "scripts/checks/fake_rank.py")  # for which torch has only private names
PUBLIC_DESPITE_ITS_UNDERSCORE = {"_replace", "_asdict", "_exit"}  # of a named tuple, and of `os`


@functools.cache
def sources():
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    trees = {file.relative_to(ROOT).as_posix(): ast.parse(file.read_text("utf-8")) for file in files}
    return trees | {"api.py": ast.parse((ROOT / "src" / "tokenmill" / "api.py").read_text("utf-8"))}


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def backward_imports(trees, order, parent):
    depth = parent.count(".") + 1
    for file, tree in trees.items():
        own = ["tokenmill", *file.removesuffix(".py").split("/")]
        if ".".join(own[:depth]) != parent or own[depth] == "__init__":
            continue
        allowed = order[: order.index(own[depth]) + 1]
        for name in imports_of(tree):
            if name.startswith(f"{parent}.") and name.split(".")[depth] in set(order) - set(allowed):
                yield f"{file} imports {name}"


def private_names(tree):
    """Those that are imported from another library, or looked up on anything but the object itself."""
    for name in imports_of(tree):
        if not name.startswith(("tokenmill", ".")) and any(map(is_private, name.split("."))):
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and ast.unparse(node.value) not in ("self", "cls"):
            yield ast.unparse(node)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC_DESPITE_ITS_UNDERSCORE


@pytest.mark.parametrize(("order", "parent"), [(PACKAGES, "tokenmill"), (WITHIN_TRAIN, "tokenmill.train")])
def test_imports_run_one_way(order, parent):
    assert list(backward_imports(sources(), order, parent)) == []


def test_a_backward_import_and_a_private_name_are_found():
    tree = ast.parse("def f():\n    from tokenmill.train import loop\n    torch._C.x\n    import a._b")
    assert len(list(backward_imports({"data/a.py": tree}, PACKAGES, "tokenmill"))) == 1
    assert len(list(backward_imports({"train/optim/a.py": tree}, WITHIN_TRAIN, "tokenmill.train"))) == 1
    assert set(private_names(tree)) == {"torch._C", "a._b"}


def test_the_model_stands_alone_and_all_else_imports_through_the_package():
    for file, tree in sources().items():
        for name in imports_of(tree):
            assert name.partition(".")[0] not in PACKAGES, f"{file}: a bare `{name}` would load a second copy"
            if file.startswith("modeling/"):
                assert not name.startswith("tokenmill"), f"{file} is copied into checkpoints"
            else:
                assert not name.startswith("."), f"{file} has a relative import"


def test_common_needs_no_torch():
    for file, tree in sources().items():
        if file.startswith("common/"):
            assert not {"torch", "transformers"} & {name.partition(".")[0] for name in imports_of(tree)}, file


def test_in_the_trainer_only_the_adapters_name_a_model_class():
    for file, tree in sources().items():
        if file.startswith("train/") and not file.startswith("train/models/"):
            assert not [name for name in imports_of(tree) if ".Tokenmill" in name or "ForCausalLM" in name], file


def test_only_the_trainer_and_the_loop_hold_the_whole_job():
    holders = {
        file
        for file, tree in sources().items()
        if file.startswith("train/") and "tokenmill.train.setup.job.Job" in imports_of(tree)
    }
    assert holders == {"train/trainer.py", "train/loop.py", "train/setup/preamble.py"}, "which only describes it"


def test_no_source_file_uses_mock():
    assert [file for file, tree in sources().items() if any("mock" in name for name in imports_of(tree))] == []


def test_private_names_of_other_libraries_are_reached_in_one_place():
    others = {
        file: tree for file, tree in sources().items() if not file.startswith(MAY_USE_PRIVATE_NAMES + ON_FAKE_TENSORS)
    }
    assert [f"{file}: {name}" for file, tree in others.items() for name in private_names(tree)] == []


def test_no_two_classes_share_a_name():
    files_by_name = defaultdict(list)
    for file, tree in sources().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                files_by_name[node.name].append(file)
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}
