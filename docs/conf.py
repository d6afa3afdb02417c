"""Builds the manual as a site: sphinx-build -W docs site"""

import re

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

import drmpc
import drmpc.reporting

project = "drmpc"
release = drmpc.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
]
templates_path = ["_templates"]
exclude_patterns = ["_templates"]

myst_heading_anchors = 3  # As on a code host, so that the same links work in both places
smartquotes_action = "D"  # Dashes only, since docstrings quote values that users copy.
highlight_language = "text"

autosummary_ignore_module_all = False
autosummary_imported_members = True
# Some file systems take these for the same name as `Audit`, `Model` and the like.
autosummary_filename_map = {
    f"drmpc.{name}": f"drmpc.{name}-function" for name in drmpc.__all__ if name.islower()
}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # The docstrings say in words what each argument takes.
napoleon_use_ivar = True
default_role = "literal"  # Docstrings put code in single backticks.

html_theme = "furo"
html_title = f"drmpc {release}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = False

PUBLIC = {name: package.__name__ for package in (drmpc, drmpc.reporting) for name in package.__all__}
MENTION = re.compile(r"(?P<prefix>dr\.)?(?P<name>\w+)(\(.*\))?")


def can_be_link(node: nodes.Node | None) -> bool:
    """Whether it is part of neither a link nor a heading."""
    if isinstance(node, nodes.reference | nodes.title | addnodes.pending_xref | addnodes.download_reference):
        return False
    return node is None or can_be_link(node.parent)


def link_public_names(app: Sphinx, page: nodes.document) -> None:
    """Make code such as `dr.simulate` or `ScenarioMPC(...)` a link to its docstring."""
    for code in list(page.findall(nodes.literal)):
        mention = MENTION.fullmatch(code.astext())
        if not mention or mention["name"] not in PUBLIC or not can_be_link(code):
            continue
        name = mention["name"]
        is_plain_word = name.isalpha() and name.islower()  # `shift` or `load` may be a user's own variable.
        if is_plain_word and not mention["prefix"] and app.env.docname != "reference":
            continue
        target = f"{PUBLIC[name]}.{name}"
        code.replace_self(
            addnodes.pending_xref("", code.deepcopy(), refdomain="py", reftype="obj", reftarget=target)
        )


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", link_public_names)
