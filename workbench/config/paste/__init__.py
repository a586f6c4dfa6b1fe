"""Read what people paste into bug reports about vLLM. Nothing pasted is ever executed."""

from workbench.config.paste.echo import rewrite, understood

__all__ = ["rewrite", "understood"]
