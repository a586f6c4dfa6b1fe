"""llama.cpp: a build's own llama-server, recorded through a preloaded library."""
