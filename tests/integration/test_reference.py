"""The manual against the code, and against itself."""

import re
import runpy
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from markdown_it import MarkdownIt
from support import ROOT

from tokenmill.common.policies import WholeRun
from tokenmill.common.schema import keys_with, to_plain
from tokenmill.train.config.recipe import Count, Stage
from tokenmill.train.recipe_files import recipe_from, shipped_recipes

RECIPES = ROOT / "docs" / "recipes.md"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/checks/write_reference.py"))


def test_the_reference_is_what_the_code_says(script):
    stale = [path.name for path, text in script["pages"]().items() if path.read_text("utf-8") != text]
    assert not stale, f"Run `python scripts/checks/write_reference.py` to refresh {', '.join(stale)}."


@dataclass
class Sample:
    # No meaning: this is a plain comment.
    rate: float = 2.5e-4  #: Beside.
    #: Above, and
    #: in two lines.
    for_: list[Count] | None = field(default_factory=lambda: [1, 2])
    forgotten: int = 0  # nor is this


def test_a_meaning_stands_beside_or_above_its_field_and_must_be_there(script):
    rows = script["key_rows"](Sample, "a.")
    assert next(rows) == ("`a.rate`", "float", "`2.5e-4`", "Beside.")
    assert next(rows) == ("`a.for`", "[int ≥ 1], null", "`[1, 2]`", "Above, and in two lines.")
    with pytest.raises(SystemExit, match=r"a\.forgotten has no meaning.*write_reference\.py"):
        next(rows)


def test_the_defaults_in_the_page_are_those_that_a_recipe_gets():
    given = {"data": {"train": "a"}, "budget": {"steps": 1}, "retrieval": {"store": "b"}}
    given |= {"evaluation": {"tasks": "piqa"}}
    rows = re.findall(r"^\| `([a-z_0-9.]+)` \| [^|]+ \| `([^|]+)` \| [^|]+ \|$", RECIPES.read_text("utf-8"), re.M)
    assert len(rows) > 50
    spelled_out = yaml.safe_load(yaml.safe_dump(given))
    for key, default in rows:
        *sections, last = key.split(".")
        section = spelled_out
        for name in sections:
            section = section.setdefault(name, {})
        section[last] = yaml.safe_load(default)
    assert to_plain(recipe_from(spelled_out)) == to_plain(recipe_from(given))


def test_the_prose_of_the_recipe_page_keeps_up():
    page = RECIPES.read_text("utf-8")
    assert set(shipped_recipes()) <= set(re.findall(r"`(\S+)`", page.partition("\n## ")[0]))
    assert all(
        f"`{key}`" in re.search(r"hold for a whole run.*?\n\n", page, re.S)[0] for key in keys_with(Stage, WholeRun)
    )
    for example in re.findall(r"```yaml\n(.*?)```", page, re.S):
        assert recipe_from(yaml.safe_load(example)).output


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    """As GitHub names them."""
    tokens, found = parsed(page), set()
    for heading in (tokens[n + 1] for n, token in enumerate(tokens) if token.type == "heading_open"):
        name = re.sub(r"[^\w\- ]", "", "".join(part.content for part in heading.children).lower()).replace(" ", "-")
        found.add(next(each for each in (name, *(f"{name}-{n}" for n in range(1, 99))) if each not in found))
    return found


def broken_links(page):
    parts = (part for token in parsed(page) for part in token.children or ())
    for link in filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts)):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if not (url.scheme or (target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target)))):
            yield link


def test_every_relative_link_and_anchor_resolves():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    assert not [f"{page.name}: {link}" for page in pages for link in broken_links(page)]


def test_broken_links_are_found(tmp_path):
    (tmp_path / "a.md").write_text("# It's `a.b`\n## Two\n## Two\n```sh\n# comment\n```\n")
    (tmp_path / "b.md").write_text(
        "# B\n[1](a.md#its-ab) [2](a.md#two-1) [3](#b) [4](https://example.com/c.md) `[5](code.md)`\n\n"
        "| [6](a.md#comment) | ![7](c.png) |\n|---|---|\n| [8](#two) | [9](c.md) |\n"
    )
    assert list(broken_links(tmp_path / "b.md")) == ["a.md#comment", "c.png", "#two", "c.md"]
