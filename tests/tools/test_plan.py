"""What `plan` says of a blend whose files are not on this machine."""

import pytest
from support import toy

from tokenmill.tools.plan import plan
from tokenmill.train.recipe_files import recipe_from
from tokenmill.train.setup.preamble import describe_sources

WEB, CODE = {"path": "absent/web", "name": "web"}, {"path": "absent/code", "name": "code"}


@pytest.mark.parametrize(
    ("data", "expected", "shown"),
    [
        ({"train": [WEB]}, {"web": 1.0}, "1.000"),
        ({"train": [WEB, CODE]}, {"web": None, "code": None}, "by size"),
        ({"train": [WEB | {"weight": 3}, CODE]}, {"web": 0.75, "code": 0.25}, "0.750"),
        ({"train": [WEB, CODE], "weights": {"web": 1, "code": 4}}, {"web": 0.2, "code": 0.8}, "0.200"),
    ],
)
def test_the_weights_are_those_that_the_run_will_have(tmp_path, data, expected, shown):
    values = toy(tmp_path / "run", "absent") | {"data": {"seq_len": 16, **data}}
    sources = plan(recipe_from(values), gpu="H100")["sources"]
    assert {name: source["weight"] for name, source in sources.items()} == expected
    assert next(describe_sources(sources)).endswith(f"weight {shown}")
