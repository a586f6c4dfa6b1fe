"""SGLang: its own loader, models and scheduler, with hooks on each rank."""
