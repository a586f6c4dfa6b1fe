import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb

parse = wb.Config.parse


def test_pairs_read_back_under_one_spelling():
    config = parse(" dtype = half, engine=HF,tp=2,kernel=gptq_marlin,kv-cache-dtype=FP8,cache=no")
    assert (config.dtype, config.engine, config.tp) == ("float16", "transformers", 2)
    assert (config.kernel, config.kv_cache_dtype, config.cache) == ("marlin", "FP8", False)
    assert parse("kernel=exllama_v2").kernel == "exllama"
    assert parse("kernel=gptq_torch").kernel == "gptq_torch"


def test_a_comma_splits_only_before_a_name():
    config = parse('env.CUDA_VISIBLE_DEVICES=0,1,arg.sizes=[1,2],arg.on=True,model="a,b=c"')
    assert config.env == {"CUDA_VISIBLE_DEVICES": "0,1"}
    assert config.engine_arguments() == {"sizes": [1, 2], "on": True}
    assert config.model == "a,b=c"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("dtpye=fp16", "Did you mean 'dtype'"),
        ("tensor_parallel_size=2", "Did you mean 'tp'"),
        ("dtype=bf61", "Did you mean 'bf16'"),
        ("engine=vlm", "Did you mean 'vllm'"),
        ("attention=egaer", "Did you mean 'eager'"),
        ("device=cdua", "Did you mean 'cuda'"),
        ("fp16", "Did you mean 'dtype=fp16'"),
        ("tp=0", "from 1 up"),
        ("kernel=marlin tp=2", "Separate pairs with commas"),
        ("dtype=fp16,dtype=bf16", "given twice"),
        ('model="open', "not closed"),
        ("model=", "no usable value"),
        ("  ", "empty"),
    ],
)
def test_a_slip_gets_advice(text, advice):
    with pytest.raises(wb.UsageError, match=advice):
        parse(text)


_TEXT = st.text(st.characters(exclude_characters="\0"), max_size=12) | st.sampled_from(
    ["a,b=c", '"q"', "x,", " y ", "--flag", "vllm serve m", "LLM("]
)
_FILLED = _TEXT.filter(str.strip)
_TABLE = st.dictionaries(
    st.from_regex(r"[A-Za-z_][a-z0-9_.]{0,6}", fullmatch=True), _TEXT, max_size=2
)
_CONFIGS = st.builds(
    wb.Config,
    model=st.none() | _FILLED,
    engine=st.sampled_from(["transformers", "gptqmodel", "vllm"]),
    dtype=st.sampled_from(["auto", "fp16", "bf16", "float32"]),
    tp=st.integers(1, 16),
    kernel=st.sampled_from([None, "marlin", "exllamav2", "gptq_torch"]),
    attention=st.sampled_from([None, "eager", "sdpa"]),
    kv_cache_dtype=st.none() | _FILLED,
    env=_TABLE,
    args=_TABLE,
    python=st.none() | _FILLED,
    layers=st.none() | st.integers(1, 99),
    cache=st.booleans(),
    keep_fp32=st.lists(st.sampled_from(["lm_head", "model.norm"]), max_size=2).map(tuple),
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(_CONFIGS)
@pytest.mark.slow
def test_the_text_form_parses_back(config):
    again = parse(str(config))
    assert again == config
    assert hash(again) == hash(config)
