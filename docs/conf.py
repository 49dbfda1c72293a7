"""Sphinx's settings. CONTRIBUTING.md has the command that builds the site."""

import envloom

project = "envloom"
release = envloom.__version__
html_title = f"envloom {release}"
html_theme = "furo"
html_show_copyright = False
html_copy_source = False
highlight_language = "text"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]
myst_heading_anchors = 3  # the same anchors as GitHub's, so that one link serves both
smartquotes = False  # which would turn the two hyphens of a flag into a dash

autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "none"
autodoc_mock_imports = ["stable_baselines3"]  # importing torch would take longer than the build
add_module_names = False
toc_object_entries_show_parents = "hide"
