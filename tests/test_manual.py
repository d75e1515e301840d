"""The commands that need an accelerator or a bucket cannot be run here, but must be well formed."""

import re
import shlex
from pathlib import Path

import pytest

from callwright.serve.cli.commands import _parser

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
MANUAL = "\n".join(page.read_text() for page in PAGES)
SHELL = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL))


@pytest.mark.parametrize("line", re.findall(r"(?:^|&& )callwright ([^#<\n]*)", SHELL, re.MULTILINE))
def test_a_command_is_accepted(line):
    words = shlex.split(line.replace("[FLAGS]", "").replace("$INDEX", "0"))
    assert _parser().parse_args(words).run.__name__ == f"run_{words[0]}"


def test_every_make_target_exists():
    named = set(re.findall(r"(?:^|`)make ([a-z-]+)", MANUAL, re.MULTILINE))
    assert {"serve", "test"} <= named
    assert named <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


def test_the_examples_of_sampling_run():
    first, second = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/sampling.md").read_text(), re.S
    )
    exec(first + second, names := {})
    assert (names["result"].values, names["state"].step.tolist()) == ({"peak": 0}, [1])
