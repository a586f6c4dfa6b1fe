"""The notebook's workbench. It needs ipywidgets, from the `notebook` extra."""
