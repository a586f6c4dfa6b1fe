"""The gptqmodel engine."""
