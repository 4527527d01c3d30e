"""The manual's examples run, and print what their comments say. Its links lead somewhere."""

import re
from contextlib import nullcontext
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

matplotlib.use("agg")

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/*.md"))}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", x, re.DOTALL) for name, x in PAGES.items()}
WITHOUT_EXAMPLE = {"benchmarks", "how-the-fit-works"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in PAGES if EXAMPLES[x] or x not in WITHOUT_EXAMPLE])
def test_a_pages_first_example_runs(name, tmp_path, monkeypatch, capsys):
    assert EXAMPLES[name], "A page begins with an example."
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for example in EXAMPLES[name] if name == "tutorial" else EXAMPLES[name][:1]:
        warning = re.search(r"# warns (.*)", example)
        with pytest.warns(match=re.escape(warning[1])) if warning else nullcontext():
            exec(example, names)
        plt.close("all")
        printed = capsys.readouterr().out
        for expected in re.findall(r"# prints (.*)", example):
            assert expected in printed


def test_links_lead_to_pages_and_headings_that_exist():
    broken = []
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(
            r"\]\(([\w./-]*)(?:#([\w-]+))?\)", path.read_text(encoding="utf-8")
        ):
            target = path.parent / (file or path.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {file}#{anchor}")
    assert broken == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}
