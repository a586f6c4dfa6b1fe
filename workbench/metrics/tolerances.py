"""Every threshold of the analysis, with what justifies it. docs/accuracy.md has the measurements.

`u` is a dtype's unit roundoff: the largest relative error of one rounding. Limits on time and
memory, such as how many rows an explanation looks at, stay beside the code that they limit.
"""

from __future__ import annotations

# An error is a fault past MARGIN times what rounding is expected to give. On the benchmark, healthy
# modules stay under it, and the faults that are caught reach 6.6 or more.
MARGIN = 4.0
CLEARLY = 2.0  # one error is clearly larger than another from this factor on
MOST = 0.9  # as a share of tokens, channels, values or energy
NEARLY_ALL = 0.99
USUAL = 0.75  # the quantile that stands for an ordinary channel, or token: half may be next to zero
PAST_FP32 = 1e-3  # relative: another batch or order of sums gives a thousandth of it in float32

# Expected rounding errors, in u. One rounding gives 0.4u on average, and a plain leaf counts as 1.
FEW_ROUNDINGS = 1.5  # a parent's own work, such as an attention core; a merge of an adapter
TWO_ROUNDINGS = 2.0  # a quantised linear and its scales; a block's two residual adds; a cast weight
MANY_ROUNDINGS = 4.0  # a whole MLP; a rounded RoPE table; two router scores that may be a tie
NARROW_SUM = 0.1  # times the root of its terms, for a sum in 16 bits. Vulkan gives 0.1 to 0.2.
FLOOR_FP32 = 16.0  # in float32, the order of a sum matters more than the rounding of its result
FLOOR_FP8_CACHE = 2**-7  # relative: a key on the edge between two fp8 values may go either way
FEW_FEATURES = 16  # fewer values can cancel to nothing, or fit a pattern by chance
GROSS = 0.02  # relative: a fused backend alone does not excuse more than this
# The expected rounding error comes from the model's code, which may be wrong in 16 bits. Past both
# GROSS and MANY_ROUNDINGS, it counts for no more than this many times what jitter gives. Eager
# attention rounds each score, which costs about sqrt(head size) times as much as rounding q and k.
UNCONFIRMED = 16.0
JITTER = 0.5  # in u: the noise that shows how ill-conditioned a module is
JITTER_REACH = 32.0  # times its tolerance: no ill-conditioning excuses a module this far off

# The other measures of a module. Each has a tolerance of its own.
MASSIVE_TOKEN = 3.0  # a token's RMS is this many ordinary channels; normal values give 0.9
MASSIVE_CHANNEL = 4.0  # in ordinary channels: the most that any one channel then counts for
CHANNEL_FLOOR = 2.0  # times the module's floor, since small channels take rounding from large ones

# Systematic error, in u: a slope less so many standard errors is a fault if it is past both bounds.
STANDARD_ERRORS = 5.0
SYSTEMATIC_SLOPE = 3.0  # the change of the parameter; a constant that was rounded twice gives 2
SYSTEMATIC_EFFECT = 1.0  # and what that does to the typical token

# Where a convention cancels, the error is CANCELS times smaller than with any of its differences
# left out. Where only an invariance undoes them, as of a layer norm to a mean, it is ABSORBED times
# smaller than they are. Permuted heads in float32 go from 1.4 to 1e-7.
CANCELS = 8.0
ABSORBED = 1000.0

# The end-to-end check, in multiples of the divergence that the reference has in the side's dtype.
BAND = 2.0  # between the two sides, since both round
DRIFT_MEDIAN = 3.0  # between one side and the reference in a fine dtype, for the median token
DRIFT_WORST = 8.0  # and its worst token, which has a long tail

# Mean KL per token, in nats, for each prompt and phase. Healthy 16-bit runs reach 0.03.
COLLAPSE_KL = 0.15
# The same for a value that is no distribution, as a relative error: a cosine of 0.97. Rounding
# inputs to FP4 gives 0.1.
COLLAPSE_ERROR = 0.25
CURED_SHARE = 0.25  # a cure leaves at most this share of the harm, and no collapse
LOOP_TOKENS = 6  # a text loops if it ends in this many tokens of one phrase,
LOOP_REPEATS = 3  # said this many times

# In nats. Rounding flips a near tie; a token this far below the best came from another computation.
NOT_REPRODUCED = 0.5

# Rounding to the nearest step errs by step / sqrt(12), and a quantiser that corrects for its errors
# by up to twice that. Past MARGIN times that, or past these, a tensor is no rounding of another.
QUANTISED_GAIN = 0.3  # relative: clipping to 2 bits shrinks a weight by less than this
MOST_CLIPPED = 0.6  # relative: AWQ clips a group's largest weight by half at most
ONLY_A_GAIN = 0.8  # the cosine between two weights that differ by a factor and by 2-bit rounding
QUANTISED_SHIFT = 0.5  # in steps: the mean error, which a wrong zero point makes a whole step

# Factors that a calibrated method folded into a block cancel. Fitted to rounded weights, they keep
# a little of the rounding's error, and of any clipping.
FOLD_LEFT_OVER = 0.6  # of the error that the quantised weights give; a real AWQ copy leaves 0.35
FOLDED_BIAS = 0.98  # the least cosine between a bias and the original with its rows' factors
FOLD_HELPS = 1.1  # times the error with the original norms, at most

# A kernel may round its inputs in a way that no reading has. It is then as far from the exact
# product as the declared way is, and 1.4 times as far from that way's own result.
OTHER_ROUNDING = (2.0, 4.0)  # times the declared way's error, for the median token and the worst
TIE = 2**-20  # relative: a quotient and a product with the inverse differ by less than this
TIE_MARGIN = 1.5  # times the error from inputs on a tie going either way
BIASED = 0.7  # the cosine between such an error and the output: past it, a scale is wrong

SAME_SKETCH = 2e-5  # relative: float32 sums of equal weights in another order

# Training against damage. In three real fine-tunes (SmolLM2-135M-Instruct, DistilBERT on SST-2 and
# BERT on NER), the median matrix moved by 4% to 8%. No cosine was under 0.94, no gain was off by
# more than 0.5% (5% for a vector), and no largest magnitude grew by more than 8%. No tensor, and no
# channel that lost its values, moved by more than 1.9 times the median matrix's RMS step.
TRAINED_CHANNELS = 0.25  # of a trained matrix's rows, and of its columns, changed at least
TRAINED_ELEMENTS = 0.01  # and of its elements: 16-bit storage loses the smallest updates
RELATED = 0.5  # the least cosine between a trained matrix and its base
UNRELATED_WEIGHT = 0.25  # the largest between a matrix and one that was drawn anew
FEW_DOUBLED = 0.25  # of the elements, at most, are twice as large in a weight that has outliers
PATTERNED = 0.8  # of a change's energy: factors and offsets of channels explain less of training's
UNPATTERNED = 0.6  # and leave this much of it, at least, where no sign flipped to prove it additive
USUAL_VECTOR = 1.0  # a bias or a norm's gain may be trained to this size from any smaller one
UNLIKE_TRAINING = 4.0  # times the change of the median trained matrix
RESCALED = 0.1  # relative: a gain, or an offset of channels, that is too large for training
REPLACED = 0.7  # relative: a weight or a channel that changed by this much has lost its values

# Outliers in one checkpoint, with no other to hold it against. In pythia-160m, GPT-2, SmolLM2-135M,
# T5, Flan-T5 and BERT, no value is over 167 times its tensor's usual magnitude, and none over 792.
USUAL_MATRIX = 0.01  # the least that it is taken to be, as USUAL_VECTOR is for a vector
LARGEST_USUAL = 32.0  # and the most, so that a tensor that blew up as a whole is found too
OUTLIER = 2000.0  # times the usual magnitude: a warning
BLOWN_UP = 1e6  # and an error

# A merge of an adapter.
MERGE_EXCESS = 0.25  # of the update, along its own direction: less is put down to rounding
MERGE_CHANCE = 3.0  # times what its rounding would give along any one direction

# A port's weights. Unrelated channels have a cosine near 0, give or take an eighth.
SAME_CHANNEL = 0.95

# With no replay, only accumulated divergence is known. In u, for 16 bits and then for float32.
PLAIN_MEDIAN = (4.0, 64.0)
PLAIN_WORST = (12.0, 256.0)
JUMP = 64.0  # a leaf that multiplies all the error before it by this much is not rounding

# Pixels. For Gemma 3, CLIP, Qwen2-VL and Pixtral, on four images:
# transformers' PIL and torchvision processors are up to 0.3% apart, and bfloat16 rounds
# by 0.2%. On a photograph, resizing by the nearest pixel is 5% to 12% off.
SAME_PIXELS = 0.02
FAINTEST_PIXELS = 0.25  # RMS: a grey image is normalised to nearly zero, and counts as this large

# A server's logprobs.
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

# Rollouts.
SURE_TOKEN = 0.02  # added to the probability of all other tokens, by which an error is divided
EARNS_ITS_PLACE = 1.2  # times less error is left, for each sampling setting that is named

# Explanations. None can change a status, except that LEFT_OVER may prove a KV cache wrong.
LEFT_OVER = 0.35  # of the error, at most, once an explanation is applied
MOST_LEFT_OVER = 0.7  # the same, where the fault is no larger than the rounding that is left
REGRESSED = 0.2  # the same, for a fit to a few input channels, which has more freedom
FIT_STEPS = (0.05, 2.0)  # the first and the longest, in the logarithm of a number that is fitted
FEWEST_ROWS = 4  # to fit anything with a free value per channel
FEW_CHANNELS = 0.125  # of the channels
STANDS_CLEAR = 25.0  # a bad channel's energy, over the mean of the rest
UNBIASED = 0.3  # the cosine between noise and the true output
LARGEST_ROUNDING = 0.5  # relative: a larger error is not down to a narrow dtype
SAME_WEIGHT = 0.01  # relative: a dequantised weight that was then stored in 16 bits
EXPERT_SHARE = 0.75  # of the tokens that went to a wrong expert, at least, show it
BY_CHANCE = 0.01  # or else it is at most this likely that all wrong tokens went to one expert

# Modules to leave dense.
WORTH_REDUCING = 1e-3  # mean KL: below this, 16-bit rounding costs as much as the quantisation
KEPT_SHARE = 1 / 3  # a keep-list cures if it leaves this share of the KL, on unseen prompts too
