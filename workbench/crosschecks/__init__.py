"""What a replay of single modules cannot show: weights, repeats, logprobs and the whole run."""
