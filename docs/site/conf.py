"""Sphinx's settings for `./run docs`. The README is the front page, and gives the contents."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

project = html_title = "Guardbit"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "docs/**.md", "course/*.md", "samples/*.md"]
html_theme = "furo"
html_theme_options = {"light_css_variables": {"code-font-size": "75%"}}
html_show_copyright = html_show_sourcelink = False
myst_heading_anchors = 4
default_role = "code"
highlight_language = "text"
autodoc_default_options = {"members": True, "undoc-members": True, "imported-members": True}


def contents_from(readme: str) -> str:
    """A hidden table of contents for each heading under "Documentation", with its rows' pages."""
    trees = ""
    for part in readme.split("\n## Documentation\n")[1].split("\n### ")[1:]:
        caption, pages = (
            part.partition("\n")[0],
            re.findall(r"(?m)^\| \[(.*?)\]\((.*?)\.md\)", part),
        )
        entries = "".join(f"{title} <{page}>\n" for title, page in pages)
        trees += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"
    return trees


def command_pages() -> str:
    def help_of(*words: str) -> str:
        return subprocess.check_output([ROOT / "build/guardbit", *words, "--help"], text=True)

    names = re.findall(r"(?m)^  (\w+) ", help_of())
    return "".join(f"\n### {name}\n\n```text\n{help_of(name)}```\n" for name in names)


def python_pages() -> str:
    modules = ("guardbit", "guardbit.nn", "guardbit.torch")
    return "".join(f"\n### {m}\n\n```{{eval-rst}}\n.. automodule:: {m}\n```\n" for m in modules)


def header_pages() -> str:
    names = re.findall(r'#include "(.*)"', (ROOT / "guardbit.h").read_text())
    return "".join(f"\n### {name}\n\n```cpp\n{(ROOT / name).read_text()}```\n" for name in names)


def complete(_app: Any, page: str, source: list[str]) -> None:
    def unless_folder(link: re.Match[str]) -> str:
        return link[1] if ((ROOT / page).parent / link[2]).is_dir() else link[0]

    # A site has no page for a folder of the source.
    text = re.sub(r"\[([^][]*)\]\(([^)#]+)\)", unless_folder, source[0])
    if page == "README":
        text += contents_from(text)
    if page == "docs/site/api":
        text += f"\n## Python\n{python_pages()}\n## Commands\n{command_pages()}"
        text += f"\n## C++\n{header_pages()}"
    source[0] = text


def add_index(app: Any, failure: Exception | None) -> None:
    if failure is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app: Any) -> None:
    app.connect("source-read", complete)
    app.connect("build-finished", add_index)
