"""MkDocs hooks: make the navigation, list the public names, and carry linked source files."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PUBLIC_NAMES = re.compile(r"<!-- the public names of (\w+) -->")


class DoctestExamples(griffe.Extension):
    """Makes mkdocstrings show an `Example:` section as code, which it does only for `Examples:`."""

    def on_instance(self, *, obj, **_):
        if obj.docstring is not None:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


def on_config(config):
    """Each section of index.md is a group, with the pages that begin the rows of its table."""
    config.nav = [{"Contents": "index.md"}]
    for section in (ROOT / "docs/index.md").read_text().split("\n## ")[1:]:
        rows = re.findall(r"(?m)^\| \[(.+?)\]\(([\w/-]+\.md)\)", section)
        config.nav.append({section.partition("\n")[0]: [{title: path} for title, path in rows]})


def up_to_docs(file):
    return "../" * file.src_uri.count("/")


def leaves_docs(file):
    """Matches this page's links to files outside docs/, and takes their path in the repository."""
    return re.compile(rf"\]\({re.escape(up_to_docs(file))}\.\./([\w./-]+)\)")


def on_files(files, config):
    pages = files.documentation_pages()
    for name in {name for page in pages for name in leaves_docs(page).findall(page.content_string)}:
        if (ROOT / name).is_file():  # or else the link is reported
            files.append(File.generated(config, f"files/{name}.txt", abs_src_path=ROOT / name))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("reference/"):
        return PUBLIC_NAMES.sub(lambda found: entries(importlib.import_module(found[1])), markdown)
    return leaves_docs(page.file).sub(rf"]({up_to_docs(page.file)}files/\1.txt)", markdown)


def entries(module, prefix="", public_classes=frozenset()):
    """The Markdown for all public names of a module, those of its public submodules too."""
    defined_here = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    names = sorted(getattr(module, "__all__", defined_here), key=str.lower)
    values = {name: getattr(module, name) for name in names}
    classes = public_classes.union(filter(inspect.isclass, values.values()))
    return "\n".join(entry(prefix + name, value, classes) for name, value in values.items())


def entry(name, value, public_classes):
    if inspect.ismodule(value):
        return entries(value, f"{name}.", public_classes)
    own_name = name.rpartition(".")[2]
    if value.__name__ != own_name:
        return f"## {name}\n\nAnother name for `{value.__name__}`.\n"
    text = f"## {name}\n\n{signature(own_name, value)}\n\n::: {value.__module__}.{own_name}\n"
    if inspect.isclass(value):
        text += f"    options: {{inherited_members: {inherited(value, public_classes)}}}\n"
    return text


def inherited(cls, public_classes):
    """The members to list with a class because no public base lists them, as Tensor's `sum`."""
    public_bases = public_classes.intersection(cls.__mro__[1:])
    return [
        name
        for name in dir(cls)
        if not name.startswith("_") and not any(hasattr(base, name) for base in public_bases)
    ]


def signature(name, value):
    """The call with its defaults. The types are in the table of arguments that follows.

    It is read from the object, so that a class shows the arguments that it inherits.
    """
    if inspect.isclass(value) and "Args:" not in value.__doc__:
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
    ]
    text = textwrap.fill(f"{name}{inspect.Signature(parameters)}", 90, subsequent_indent="    ")
    return f"```py\n{text}\n```"
