"""The examples of the manual and of the docstrings."""

import doctest
import re

import mlx.core as mx
import pytest

from mlx_fused import Rotary, moe
from mlx_fused._ops import attention, delta, norm, rope_family
from references.compare import RECORDED, assert_rotates_as
from references.record import CONFIGS
from toolchain import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_of_a_page_run_in_order_and_their_assertions_hold(backend, page):
    assert any("assert " in example for example in examples(page))
    names = {}
    for example in examples(page):
        exec(example, names)


@pytest.mark.parametrize(
    "documented", [rope_family, attention, delta, norm, moe, Rotary], ids=lambda x: x.__name__
)
def test_docstring_examples(documented):
    names = vars(rope_family) | vars(attention) | vars(delta) | vars(norm) | vars(moe) | {"mx": mx}
    tests = doctest.DocTestFinder().find(documented, module=False, globs=names)
    results = [doctest.DocTestRunner().run(test) for test in tests]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)


def family_lines():
    text = (ROOT / "docs/rotations.md").read_text()
    rows = re.findall(r"^\| (.+) \| `(Rotary\.from_config.*?)`", text, re.MULTILINE)
    return [(family, line) for families, line in rows for family in families.split(", ")]


@pytest.mark.parametrize(("family", "line"), family_lines())
def test_line_for_a_model_family_builds_the_rotation_of_transformers(family, line):
    name = {name.replace(",", ""): name for name in CONFIGS}[family]
    built = eval(line, {"Rotary": Rotary, "config": CONFIGS[name][0]})
    assert_rotates_as(built, **RECORDED[name])


def test_every_row_of_the_table_of_families_is_run():
    section = (ROOT / "docs/rotations.md").read_text().partition("| family | its `Rotary` |")[2]
    rows = section.partition("\n\n")[0].strip().splitlines()[1:]
    assert rows
    assert {row.split("|")[1].split(",")[0].strip() for row in rows} <= dict(family_lines()).keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
