"""The thresholds for a server's logprobs. docs/endpoint.md has the measurements."""

from __future__ import annotations

# Times the median token's error under an emulated quantisation of about as many bits. Healthy
# GGUF files give 0.3 to 1.1 times that, and SmolLM2-135M's Q4_0 with q and k unpermuted 3.9.
ESTIMATE_MARGIN = 2.0
# GPTQ's and AWQ's groups of 128, and FP4's inputs, lose about half a bit against blocks of 32.
GROUPED_BITS = 3.5
# Rounded weights are the server's own if its error holds this share of theirs, by regression. Q4_0
# files with one wrong layer give 0.97 and 1.16, and healthy ones with an importance matrix 0.63 to
# 0.70.
SAME_ROUNDING = 0.9
SAME_FILE_SIZE = 0.005  # relative: a GGUF file has a few small tensors that its checkpoint lacks
# A server's error is rounding if its answers to one prompt differ by this share of it. For the
# worst token, a healthy BF16 file gives 0.7, and a broken one 0.02.
SCATTER = 0.5

# Logits that were rounded to a dtype differ by whole steps of it. Only pairs that would do so by
# chance at most one time in four are counted.
ON_GRID = 0.9  # of those pairs
FEWEST_ON_GRID = 16
