"""The recorder as one file, for a container where nothing can be installed.

All but `build` and `shake` runs inside that file: Python 3.9, torch 2.1 and nothing else.
"""

from workbench.bundle.build import write_bundle

__all__ = ["write_bundle"]
