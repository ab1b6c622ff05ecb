"""The Sphinx configuration of the documentation site. CONTRIBUTING.md has the build command."""

import re
from importlib import metadata

project = "Quickwood"
release = metadata.version("quickwood")

extensions = ["myst_parser", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["templates"]
exclude_patterns = ["templates"]
default_role = "code"  # docstrings quote code in single backticks
myst_heading_anchors = 4
smartquotes = False

autodoc_typehints = "none"  # the docstrings give the types
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_param = False
napoleon_use_rtype = False

html_theme = "furo"
html_title = f"{project} {release}"
html_copy_source = False
html_show_copyright = False
html_use_index = False


def append_navigation(app, source_name, source):
    """Add a table of contents for each section of index.md, from the links that start its rows.

    So the page stays plain Markdown, and the build fails if it omits a page.
    """
    if source_name != "index":
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        links = re.findall(r"^\| \[(.+?)\]\((.+?)\.md\)", section, re.MULTILINE)
        entries = "".join(f"{title} <{page}>\n" for title, page in links)
        source[0] += f"\n```{{toctree}}\n:caption: {caption}\n:hidden:\n{entries}```\n"


def skip_configuration_methods(app, kind, name, member, is_skipped, options):
    """Omit scikit-learn's configuration methods, whose docstrings link to its own site."""
    return bool(re.fullmatch(r"set_\w+_request|get_metadata_routing|set_output", name)) or None


def escape_trailing_underscores(app, kind, name, member, options, lines):
    """Keep a fitted attribute in a shape, such as `(n_features_in_,)`, from being a link."""
    lines[:] = [re.sub(r"(`+[^`]*`+)|(?<=\w)_\b", _escape_match, line) for line in lines]


def _escape_match(match):
    return match[1] or r"\_"


def setup(app):
    app.connect("source-read", append_navigation)
    app.connect("autodoc-skip-member", skip_configuration_methods)
    app.connect("autodoc-process-docstring", escape_trailing_underscores, priority=600)
