"""Which environment variables a worker must have had from its first instruction.

A library may read any variable as it is imported, so a warm process is reused only if it started
with the same ones. Workers import this: standard library only.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

# Those of a shell or a notebook session, and those that libraries set as they are imported. Any
# other may switch a kernel.
IRRELEVANT = re.compile(
    r"_|PWD|OLDPWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOWID|STY|PS1|LS_COLORS|MPLBACKEND|(GIT_)?PAGER"
    r"|(NO_|FORCE_|CLI)COLOR(_FORCE)?|COLOR(TERM|FGBG)|(TERM|TMUX)(_.*)?"
    r"|(SSH|XDG_SESSION|DBUS|VSCODE|JPY|JUPYTER|PYDEVD|PYTEST)_.*"
    r"|WORKBENCH_CACHE.*|TORCHINDUCTOR_CACHE_DIR|KMP_DUPLICATE_LIB_OK|KMP_INIT_AT_FORK"
)
_OURS = "WORKBENCH_"  # no library reads these, and the workbench reads none as it is imported


def needed_at_start(variables: Mapping[str, str], chosen: Collection[str]) -> dict[str, str]:
    """`chosen` are those that the side itself sets, which count even where they look irrelevant."""
    return {
        name: value
        for name, value in variables.items()
        if not name.startswith(_OURS) and (name in chosen or not IRRELEVANT.fullmatch(name))
    }
