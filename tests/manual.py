"""The pages under docs/, for the tests that hold them against the code."""

import re

from tests.harness import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def section(name, heading):
    """The text under a heading such as "## Settings", with its subsections."""
    depth = heading.index(" ")
    _, rest = page(name).split(f"\n{heading}\n")
    return re.split(rf"\n#{{2,{depth}}} ", rest)[0]
