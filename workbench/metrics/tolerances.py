"""Every threshold of the analysis, with what justifies it. docs/accuracy.md has the measurements.

`u` is a dtype's unit roundoff: the largest relative error of one rounding. Limits on time and
memory, such as how many rows an explanation looks at, stay beside the code that they limit.
"""

from __future__ import annotations

# A module is at fault when its error is past MARGIN times what a sound one gives, or its floor.
MARGIN = 4.0
FLOOR_LEAF = 1.0  # in u: a 16-bit leaf rounds its result, and a norm rounds twice
FLOOR_PACKED = 2.0  # a quantised kernel also rounds each scale and dequantised weight
FLOOR_PARENT = 1.5  # a parent's own work, such as an attention core, is a short chain of roundings
FLOOR_CHAIN = 4.0  # a long one: a whole MLP, or a RoPE table that was rounded before its use
FLOOR_FP32 = 16.0  # in float32, the order of a sum matters more than the rounding of its result
FLOOR_FP8_CACHE = 2**-7  # relative: a key on the edge between two fp8 values may go either way
FEW_FEATURES = 16  # a narrower row can cancel to nothing, so it is measured against its neighbours
GROSS = 0.02  # relative: a fused backend alone does not excuse more than this
# The yardstick runs the model's own code, which may itself be wrong in 16 bits. Past both GROSS and
# a long chain's allowance, it counts for no more than this many times what jitter gives. Eager
# attention rounds each score, which costs about sqrt(head size) times as much as rounding q and k.
UNCONFIRMED = 16.0
JITTER = 0.5  # in u: the noise that shows how ill-conditioned a site is
JITTER_REACH = 32.0  # times its allowance: further off than this, no sensitivity excuses a site

# The other measures of a module. Each has a yardstick of its own.
USUAL_CHANNEL = 0.75  # the quantile of a token's magnitudes that stands for an ordinary channel
MASSIVE_TOKEN = 3.0  # a token's RMS is this many ordinary channels; normal values give 0.9
MASSIVE_CHANNEL = 4.0  # in ordinary channels: the most that any one channel then counts for
CHANNEL_FLOOR = 2.0  # times the module's floor, since small channels take rounding from large ones
RESIDUAL = 1.0  # a module's output is a residual stream if it adds less than this share of it
RESIDUAL_ROUNDING = 2.0  # in u of each element: a block rounds its stream once for each branch
PROPORTIONAL = 2.0  # in u: a head's output is this close to a multiple of the logits

NEAR_TIE = 4.0  # in u of the largest score: each of two scores may have been rounded twice

# A convention leaves the span around it right. The span's error is CANCELS times smaller than each
# difference inside it, and than what the first would do alone. Where nothing undoes them but an
# invariance, as of a layer norm to a mean, they must leave ABSORBED times less.
CANCELS = 8.0
ABSORBED = 1000.0
UNDONE_IN_PART = 2.0  # in place of CANCELS, where what undoes them may have a fault of its own
WORTH_A_LOOK = 0.5  # of the largest difference: the most that A and B may then differ at the span

# The sum. The band is this many times a sound model's divergence, since both sides round.
BAND = 2.0
DRIFT_MEDIAN = 3.0  # a side may drift this many times as far from the truth as a sound one does
DRIFT_WORST = 8.0  # and its worst token, which has a long tail
DRIFT_TIE = 4.0  # in u: with nothing pinned, rounding has gathered by the time it reaches a router
CONTEXT = 1e-3  # relative, in float32: batching alone moves a token by a thousandth of this

# Mean KL per token, in nats, for each prompt and phase. Sound 16-bit runs stay well under it.
COLLAPSE_KL = 0.15
COLLAPSE_ERROR = 0.25  # the same for an output that is no distribution: relative, a cosine of 0.97
CURED_SHARE = 0.25  # a cure leaves at most this share of the harm, and no collapse
CURED_TOP1 = 0.9  # a full cure also restores the text, and this share of the top tokens
LOOP_TOKENS = 6  # a text loops if it ends in this many tokens of one phrase,
LOOP_REPEATS = 3  # said this many times

# In nats. Rounding flips a near tie; a token this far below the best came from another computation.
NOT_REPRODUCED = 0.5

UNDERFLOW_LOSS = 0.25  # the median token loses this much below the dtype's smallest numbers

# Rounding to the nearest step errs by step / sqrt(12), and a quantiser that corrects for its errors
# by up to twice that. Past these, the tensors are no rounding of the original.
QUANTISED_WEIGHT = 4.0  # times that error, over a weight
QUANTISED_CHANNEL = 8.0  # and over one output channel
QUANTISED_GAIN = 0.3  # relative: clipping to 2 bits shrinks a weight by less than this
QUANTISED_PATCH = 2.0  # times that error, for the part of it that lies along a few weights
MOST_CLIPPED = 0.6  # relative: AWQ clips a group's largest weight by half at most
ONLY_A_GAIN = 0.8  # the cosine between two weights that differ by a factor and by 2-bit rounding
QUANTISED_SHIFT = 0.5  # in steps: the mean error, which a wrong zero point makes a whole step

# Factors that a calibrated method folded into a block cancel. Fitted to rounded weights, they keep
# a little of the rounding's error, and of any clipping.
FOLD_LEFT_OVER = 0.6  # of the error that the quantised weights give; a real AWQ copy leaves 0.35
FOLDED_BIAS = 0.98  # the least cosine between a bias and the original with its rows' factors
FOLD_FLOOR = 2**-7  # relative: folded norms are stored in 16 bits
FOLD_HELPS = 1.1  # times the error with the original norms, at most

# A kernel may round its inputs in a way that no reading has. It is then as far from the exact
# product as the declared way is, and 1.4 times as far from that way's own result.
OTHER_ROUNDING = (2.0, 4.0)  # times the declared way's error, for the median token and the worst
TIE = 2**-20  # relative: a quotient and a product with the inverse differ by less than this
TIE_MARGIN = 1.5  # times the error from inputs on a tie going either way
BIASED = 0.7  # the cosine between such an error and the output: past it, a scale is wrong
CLEAR_READING = 0.25  # of the declared way's error, at most, is left by a reading that surely fits
INPUT_LOSS = 0.25  # relative: the median token's error from a static input scale; FP4 gives 0.1

SAME_SKETCH = 2e-5  # relative: float32 sums of equal weights in another order
SKETCH_ROUNDING = 2.0  # in u: a cast moves a weight by 0.4u, and a sketch is good to a factor of 3
SIBLINGS = 1.01  # times both roundings: a float16 and a bfloat16 copy of one weight

# Training against damage. In three real fine-tunes (SmolLM2-135M-Instruct, DistilBERT on SST-2 and
# BERT on NER), the median matrix moved by 4% to 8%. No cosine was under 0.94, no gain was off by
# more than 0.5% (5% for a vector), and no largest magnitude grew by more than 8%. No tensor, and no
# channel that lost its values, moved by more than 1.9 times the median matrix's RMS step.
FEWEST_TRAINED = 2  # matrices: a single one that changed is named, however it changed
TRAINED_CHANNELS = 0.25  # of a trained matrix's rows, and of its columns, changed at least
TRAINED_ELEMENTS = 0.01  # and of its elements: 16-bit storage loses the smallest updates
RELATED = 0.5  # the least cosine between a trained matrix and its base
UNRELATED_WEIGHT = 0.25  # the largest between a matrix and one that was drawn anew
FEW_DOUBLED = 0.25  # of the elements, at most, are twice as large in a weight that has outliers
PATTERNED = 0.8  # of a change's energy: factors and offsets of channels explain less of training's
UNPATTERNED = 0.6  # and leave this much of it, at least, where no sign flipped to prove it additive
GROWN = 4.0  # times the other side's largest magnitude: training takes no value that far
USUAL_VECTOR = 1.0  # a bias or a norm's gain may be trained to this size from any smaller one
UNLIKE_TRAINING = 4.0  # times the change of the median trained matrix
RESCALED = 0.1  # relative: a gain, or an offset of channels, that is too large for training
REPLACED = 0.7  # relative: a weight or a channel that changed by this much has lost its values

# Outliers in one checkpoint, with no other to hold it against. In pythia-160m, GPT-2, SmolLM2-135M,
# T5, Flan-T5 and BERT, no value is over 167 times its tensor's usual magnitude, and none over 792.
USUAL_SHARE = 0.9  # the quantile of a tensor's non-zero magnitudes that counts as usual
USUAL_MATRIX = 0.01  # the least that it is taken to be, as USUAL_VECTOR is for a vector
LARGEST_USUAL = 32.0  # and the most, so that a tensor that blew up as a whole is found too
OUTLIER = 2000.0  # times the usual magnitude: a warning
BLOWN_UP = 1e6  # and an error

# A merge rounds the base, the update and their sum, each by 0.4u of the weight at most.
MERGE_ROUNDING = 1.5  # in u
MERGE_EXCESS = 0.25  # of the update, along its own direction: less is put down to rounding
MERGE_CHANCE = 3.0  # times what that allowance would give along any one direction

# A port's weights. Unrelated channels have a cosine near 0, give or take an eighth.
SAME_CHANNEL = 0.95
MOST_CHANNELS = 0.9  # of a matrix are found, at least

# With no replay, only accumulated divergence is known. In u, for 16 bits and then for float32.
PLAIN_MEDIAN = (4.0, 64.0)
PLAIN_WORST = (12.0, 256.0)
JUMP = 64.0  # a leaf that multiplies all the error before it by this much is not rounding
SMALLEST_JUMP = 1e-3
SUSPECT_JUMP = 4.0  # enough to be the first place to look

# Pixels. transformers' PIL and torchvision processors are up to 0.3% apart, and bfloat16 rounds
# by 0.2%. On a photograph, resizing by the nearest pixel is 5% to 12% off.
SAME_PIXELS = 0.02
FAINTEST_PIXELS = 0.25  # RMS: a grey image is normalised to nearly zero, and counts as this large

# A server's logprobs. docs/endpoint.md has the measurements.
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

# Explanations. None of these can change a status.
LEFT_OVER = 0.35  # of the error, at most, once an explanation is applied
REPRODUCED = 0.5  # the same, for a rerun in fewer bits, which rounds differently
REGRESSED = 0.2  # the same, for a fit to a few input channels, which has more freedom
AS_GOOD = 2.0  # times the least that is left over: the first such explanation is named
FEWEST_ROWS = 4  # to fit anything with a free value per channel
FEW_CHANNELS = 0.125  # of the channels
OUTSIDE_THE_FEW = 0.1  # of the error's energy, at most
STANDS_CLEAR = 25.0  # a bad channel's energy, over the mean of the rest
FEW_SURVIVORS = 0.01  # of the values that were not flushed lie well under the cut
DISTINCT = 0.99  # of the channels are still there after a permutation, as opposed to a copy
UNBIASED = 0.3  # the cosine between noise and the true output
WIDEST_ROUNDING = 64.0  # in u of the narrower dtype: a larger error is not down to that dtype
LARGEST_ROUNDING = 0.5  # relative: nor is this one, whatever the dtype
SAME_WEIGHT = 0.01  # relative: a dequantised weight that was then stored in 16 bits
STANDS_OUT = 0.5  # of the highest cost, or of the harm
EXPERT_SHARE = 0.75  # of the tokens that went to a wrong expert, at least, show it
BY_CHANCE = 0.01  # or else it is at most this likely that all wrong tokens went to one expert
RANK_AT_FAULT = 0.25  # of the worst rank's error

# Modules to leave dense. docs/keep-dense.md has the measurements.
WORTH_REDUCING = 1e-3  # mean KL: below this, 16-bit rounding costs as much as the quantisation
KEPT_SHARE = 1 / 3  # a keep-list cures if it leaves this share of the KL, on unseen prompts too
IMPROVED_SHARE = 0.9  # and is an improvement if it leaves this share
UNDERESTIMATE = 2.0  # a module's measured KL is seldom more than this many times its estimate
