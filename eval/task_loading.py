"""lm-eval's tasks, with their rows from a folder or from the Hub."""

import difflib
import functools
import io
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub

from tokenmill import InputError, needs_extra
from tokenmill.common.patching import environment, replaced
from tokenmill.common.terminal import without_library_bars
from tokenmill.eval.request import Request
from tokenmill.eval.task_data import KNOWN_TASKS, file_of, read_rows, require_data

with needs_extra("eval", "A benchmark"):
    import lm_eval.tasks
    from lm_eval.api.task import ConfigurableTask

log = logging.getLogger(__name__)

OUR_TASKS = Path(__file__).parent / "tasks"
THEIR_TASKS = Path(lm_eval.tasks.__file__).parent
# Where the suites' tasks are. Indexing all of lm-eval's takes many seconds.
USUAL_FOLDERS = (
    "arc",
    "hellaswag",
    "piqa",
    "super_glue/boolq",
    "winogrande",
    "lambada",
    "wikitext",
    "swde",
    "fda",
    "squad_completion",
)
PATIENCE = 5  # seconds for the Hub's first answer


@functools.cache
def task_manager(everything: bool = False, include_path: str | None = None) -> Any:
    folders: list[Path | str] = [OUR_TASKS]
    if include_path:
        folders.append(include_path)
    usual = [] if everything else [THEIR_TASKS / folder for folder in USUAL_FOLDERS]
    return lm_eval.tasks.TaskManager(include_path=usual + folders, include_defaults=everything)


def load_tasks(request: Request) -> dict[str, Any]:
    """Each task by name, those within a group or tag included.

    Raises InputError before any is scored.
    """
    names = request.harness_tasks
    manager = task_manager(not KNOWN_TASKS.issuperset(names), request.include_path)
    for name in names:
        if name not in manager.all_tasks:
            nearest = difflib.get_close_matches(name, manager.all_tasks, n=1)
            fix = f"Did you mean {nearest[0]}?" if nearest else "`lm_eval ls tasks` lists them."
            raise InputError(f"lm-eval has no task {name}. {fix}")
    require_data(request, [name for name in names if name in manager.all_subtasks])

    tasks: dict[str, Any] = {}
    failures = []
    with ExitStack() as stack:
        if names and not request.data:
            stack.enter_context(offline_unless_the_hub_answers())
        for name in names:
            try:
                with _rows_from(request, name), quiet():
                    tasks |= manager.load(name)["tasks"]
            except InputError:
                raise
            except Exception as error:  # a task's own code, its templates, or the client
                reason = " ".join(str(error).split())[:200]
                failures.append(f"  {name}: {type(error).__name__}: {reason}")
    if failures:
        if request.data:
            fix = "Check that the rows have the fields of the task's data set."
        else:
            fix = "Without a network, use --data with a folder from `tokenmill data fetch`."
        lines = ["These tasks cannot be loaded, so nothing was scored:", *failures, fix]
        raise InputError("\n".join(lines))
    return tasks


@contextmanager
def _rows_from(request: Request, asked: str) -> Iterator[None]:
    """Make tasks read their rows from --data, if that is given.

    Some tasks are classes that take no configuration, so the one place to step in is `download`.
    """
    original = ConfigurableTask.download

    def download(task: Any, *arguments: Any, **options: Any) -> None:
        if not request.data:
            return original(task, *arguments, **options)
        name = task.config.task or asked
        require_data(request, [name])
        path = file_of(Path(request.data), name)
        assert path is not None
        rows = datasets.Dataset.from_list(read_rows(path))
        task.dataset = defaultdict(lambda: rows)  # zero-shot, so only the scored split is ever read

    with replaced(ConfigurableTask, download=download):
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Silence lm-eval, which draws several bars for each task and warns for every example."""
    logger = logging.getLogger("lm_eval")
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        stack.enter_context(without_library_bars())
        # Its bootstrap would fork the model.
        stack.enter_context(environment(DISABLE_MULTIPROC="1"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        yield


def hub_answers() -> bool:
    try:
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=PATIENCE)
    except Exception:  # of its HTTP library, or its own offline mode
        return False
    return True


@contextmanager
def offline_unless_the_hub_answers() -> Iterator[None]:
    """Behind a firewall that drops packets, each data set would be retried for minutes."""
    with ExitStack() as stack:
        if not hub_answers():
            log.warning("The Hub does not answer, so only data sets in the cache can be used.")
            for module in (datasets.config, huggingface_hub.constants):
                stack.enter_context(replaced(module, HF_HUB_OFFLINE=True))
        yield


def scored_rows(task: Any) -> Any:
    """The split that lm-eval scores, before the task's own preparation."""
    by_class = "test" if task.has_test_docs() else "validation"
    return task.dataset[task.config.test_split or task.config.validation_split or by_class]
