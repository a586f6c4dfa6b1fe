"""Read what people paste into bug reports about vLLM. Nothing pasted is ever executed."""

from workbench.config.paste.echo import as_pasted, is_offline, rewrite, understood
from workbench.config.paste.reading import GAP

__all__ = ["GAP", "as_pasted", "is_offline", "rewrite", "understood"]
