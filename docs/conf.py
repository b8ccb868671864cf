"""Sphinx configuration. From the repository's root: `sphinx-build -W -c docs . site`."""

import re
import shutil
from pathlib import Path

from sphinx.application import Sphinx

import slopewise

project = "slopewise"
release = slopewise.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# The source directory is the repository, so relative links work both there and in the site.
root_doc = "README"
include_patterns = ["*.md", "docs", "docs/*.md", "docs/*.rst"]
myst_heading_anchors = 3
smartquotes = False
highlight_language = "python"
# Pygments lacks DuckDB's struct literals.
suppress_warnings = ["misc.highlighting_failure"]

default_role = "literal"
autodoc_default_options = {"members": True, "exclude-members": "__init__, __new__"}
autodoc_typehints = "none"
autodoc_class_signature = "separated"
autodoc_member_order = "bysource"
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"slopewise {release}"
html_theme_options = {"light_css_variables": {"code-font-size": "75%"}}
html_show_copyright = False
html_copy_source = False


def append_navigation(app: Sphinx, document_name: str, source: list[str]) -> None:
    """Build the sidebar from the README's table of pages, with a section for each row."""
    if document_name != root_doc:
        return
    for caption, links in re.findall(r"(?m)^\| ([\w ]+) \| (\[.*)\|$", source[0]):
        pages = "\n".join(re.findall(r"\]\(([\w/-]+)\.(?:md|rst)\)", links))
        if pages:
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def write_index_page(app: Sphinx, exception: Exception | None) -> None:
    if exception is None and app.builder.name == "html":
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", append_navigation)
    app.connect("build-finished", write_index_page)
