"""MkDocs hooks: list the public names, and carry the repository's files that pages link to."""

import importlib
import inspect
import logging
import re
import sys
import textwrap
from enum import Enum
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
LEAVES_DOCS = re.compile(r"\]\(\.\./([\w./-]+)\)")
PUBLIC_NAMES = re.compile(r"<!-- the public names of (\w+) -->")

# mkdocstrings reads source, where it cannot follow `__all__`; we ask the imported package.
logging.getLogger("mkdocs.plugins.griffe").addFilter(lambda log: "__all__" not in log.getMessage())


def on_files(files, config):
    texts = [page.content_string for page in files.documentation_pages()]
    for name in {name for text in texts for name in LEAVES_DOCS.findall(text)}:
        if (ROOT / name).is_file():  # or else the link is reported
            files.append(File.generated(config, f"files/{name}.txt", abs_src_path=ROOT / name))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("reference/"):
        return PUBLIC_NAMES.sub(lambda found: entries(importlib.import_module(found[1])), markdown)
    return LEAVES_DOCS.sub(r"](files/\1.txt)", markdown)


def entries(module, prefix=""):
    own = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    names = sorted(getattr(module, "__all__", own), key=str.lower)
    return "\n".join(entry(prefix + name, getattr(module, name)) for name in names)


def entry(name, value):
    if inspect.ismodule(value):
        return entries(value, f"{name}.")
    home, own_name = value.__module__, name.rpartition(".")[2]
    in_source = re.search(rf"(?m)^(def|class) {own_name}\b", inspect.getsource(sys.modules[home]))
    # Others are made at import, as the functions of the elementwise table are.
    text = f"::: {home}.{own_name}" if in_source else inspect.getdoc(value) or ""
    return f"## {name}\n\n{signature(own_name, value)}\n\n{text}\n"


def signature(name, value):
    """From the object, so that a class shows the arguments that it inherits."""
    if inspect.isclass(value) and (
        issubclass(value, Enum | BaseException) or inspect.isabstract(value)
    ):
        return ""
    text = re.sub(r"\b(\w+\.)+(?=[A-Z])|~|: \*<.*?>", "", f"{name}{inspect.signature(value)}")
    return f"```py\n{textwrap.fill(text, 90, subsequent_indent='    ')}\n```"
