"""Runs the Python blocks of the manual's pages, and compares what they print with what is shown.

A text block that directly follows a Python block is its output if one of these comments comes
between them:

    <!-- output -->                 it is the same on every CPU
    <!-- output, numbers vary -->   only its words are, as with timings

`python -m tests.manual [PAGE ...]` writes the outputs and pictures of those pages anew.
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

import cudnnwrap as cw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
BLOCK = re.compile(
    r"```python\n(?P<code>.*?)```"
    r"(?:\s*<!-- output(?P<varies>, numbers vary)? -->\s*```text\n(?P<output>.*?)```)?",
    re.DOTALL,
)


def run(page, names):
    """Runs the page's blocks with `names` as globals, and yields each with what it printed."""
    text = page.read_text()
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start("code"))  # for tracebacks
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(lines_before + block["code"], page, "exec"), names)
        yield block, "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())


def stable_part(output, numbers_vary):
    """Numbers also decide the widths of a table's columns, and the order of its rows."""
    if not numbers_vary:
        return output
    lines = re.sub(r"\d[\d,.]*(e-\d+)?", "#", output).splitlines()
    return sorted(" ".join(line.split()) for line in lines)


def pictures(page):
    """The pictures that a tutorial shows. Its code writes each, under the same file name."""
    if page not in TUTORIALS:
        return []
    return [page.parent / name for name in re.findall(r"!\[.*?\]\((.*?)\)", page.read_text())]


def rewrite(page):
    text = page.read_text()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for block, printed in reversed(list(run(page, {"__name__": "__main__"}))):
            if block["output"] is not None:
                text = text[: block.start("output")] + printed + text[block.end("output") :]
        for picture in pictures(page):
            shutil.copyfile(picture.name, picture)
    page.write_text(text)


if __name__ == "__main__":
    chosen = [Path(name).resolve() for name in sys.argv[1:]]
    for page in chosen or [page for page in PAGES if "<!-- output" in page.read_text()]:
        with cw.Handler("cpu"):
            rewrite(page)
