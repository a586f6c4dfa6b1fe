"""llama.cpp on tiny random models, converted and quantised by its own tools."""
