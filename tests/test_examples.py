"""Every example, and every block of Python in the manual, runs on every device."""

import re
import runpy
from pathlib import Path

import pytest

import cudnnwrap as cw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT_EXAMPLES = [x for x in sorted(ROOT.glob("examples/*.py")) if "def main(" not in x.read_text()]


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.fixture(autouse=True)
def on_this_device(h, tmp_path, monkeypatch):
    make, device = cw.Handler, h.device
    monkeypatch.setattr(cw, "Handler", lambda *_, **options: make(**{**options, "device": device}))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", SHORT_EXAMPLES, ids=lambda path: path.name)
@pytest.mark.long_on_fake_gpu
def test_example(path, capsys):
    runpy.run_path(str(path))
    assert capsys.readouterr().out


@pytest.mark.long
def test_the_fashion_example_on_the_sample(device, capsys):
    if device == "fake_gpu":
        pytest.skip("the fake GPU is too slow for an epoch")
    main = runpy.run_path(str(ROOT / "examples/fashion_mnist.py"))["main"]
    main(ROOT / "layers/data/fashion_mnist", epochs=1)
    assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) > 65


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda path: path.name)
def test_page(page, device):
    if page.name == "README.md" and device == "fake_gpu":
        pytest.skip("the fake GPU is too slow for an epoch")
    names = {"__name__": "__main__"}
    exec(compile(code_in(page), page.name, "exec"), names)
    assert "cw" in names
