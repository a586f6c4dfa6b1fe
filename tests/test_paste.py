import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.config.paste import rewrite, understood

parse = wb.Config.parse
WANTED = wb.Config(
    model="org/m", engine="vllm", dtype="float16", tp=2, args={"max_model_len": 4096}
)
FLAGS = "--dtype half -tp 2 --max-model-len 4096"
OLD_LOG = (
    "INFO 08-18 10:33:52 llm_engine.py:70] Initializing an LLM engine with config: model='org/m', "
    "tokenizer='org/m', tokenizer_mode=auto, trust_remote_code=False, dtype=torch.float16, "
    "max_seq_len=4096, download_dir=None, load_format=LoadFormat.AUTO, tensor_parallel_size=2, "
    "quantization=None, seed=0)\nINFO 08-18 10:33:59 llm_engine.py:200] # GPU blocks: 7"
)
NEW_LOG = (
    "\x1b[1;36m(EngineCore pid=39)\x1b[0m INFO 08-17 22:48:14 [core.py:74] Initializing a V1 LLM "
    "engine (v0.10.1) with config: model='org/m', speculative_config=None, tokenizer='org/m', "
    "revision=main, trust_remote_code=True, dtype=torch.bfloat16, max_seq_len=1024, "
    "download_dir='/data', tensor_parallel_size=4, pipeline_parallel_size=1, "
    "quantization=gptq_marlin, enforce_eager=False, kv_cache_dtype=fp8_e5m2,  device_config=cuda, "
    "decoding_config=DecodingConfig(backend='auto', dtype=float32), seed=None, "
    "enable_prefix_caching=True, chunked_prefill_enabled=False, "
    'compilation_config={"level":3,"cache_dir":"/x","capture_sizes":[256,248,'
)
SPELLINGS = [
    f"vllm serve org/m {FLAGS}",
    f"vllm serve {FLAGS} org/m",
    f"$ vllm serve org/m {FLAGS} --port 8000 > log.txt 2>&1 &",
    f"# vllm serve org/m {FLAGS}",
    f"(base) me@box:~/work$ nohup vllm serve org/m {FLAGS} | tee log",
    f"[me@box vllm]$ vllm serve org/m {FLAGS}",
    f"```bash\nvllm serve 'org/m' {FLAGS}  # two cards\n```",
    f"`vllm serve org/m {FLAGS}`",
    f"MODEL=org/m\nvllm serve ${{MODEL}} {FLAGS}",
    f"cd /srv && vllm serve --trust-remote-code org/m {FLAGS} --served-model-name a b",
    "vllm serve org/m \\\r\n  --dtype=half \\ \r\n> -tp 2 \\\r\n --max_model_len=4K",
    "vllm serve org/m\n  --dtype float16\n  --tensor-parallel 2\n  --max-model-len 4096",
    "vllm serve org/m \\ --dtype half \\ -tp=2 \\--max-model-len 4096",
    "vllm serve \u201corg/m\u201d \u2014dtype\u00a0\u2018half\u2019 \u2013tp 2 --max-model-len 4K",
    f"CUDA_VISIBLE_DEVICES=0,1 python3 -m vllm.entrypoints.openai.api_server --model org/m {FLAGS}",
    f"docker run --gpus all -p 8000:8000 --ipc=host vllm/vllm-openai:v0.5.0 --model org/m {FLAGS}",
    f"sudo docker run -v ~/c:/c --device /dev/kfd vllm/vllm-openai org/m {FLAGS}",
    f"--model org/m {FLAGS}",
    'llm = LLM("org/m", dtype=torch.float16, tensor_parallel_size=2, max_model_len=4096)',
    'from vllm import LLM\nname = "org/m"\nllm = LLM(\n  model=name,  # it, (sadly)\n'
    '  dtype="half",\n  tensor_parallel_size = 2,\n  max_model_len=4_096,\n)\nllm.generate(seed=1)',
    '>>> LLM(model="org/m", dtype="half",\n...     tensor_parallel_size=2, max_model_len=4096',
    'LLM(model="org/m" dtype=half tensor-parallel-size=2,, max_model_len=4096))',
    'LLM(model="org/m, dtype="half", tensor_paralel_size=2, max_model_len=4096)',
    OLD_LOG,
]


@pytest.mark.parametrize("text", SPELLINGS)
def test_every_spelling_reads_the_same(text):
    config = parse(text)
    assert config == WANTED
    assert hash(config) == hash(WANTED)
    assert parse(str(config)) == config


def test_a_log_line_keeps_only_what_can_be_passed_back():
    config = parse(NEW_LOG)
    assert (config.dtype, config.tp, config.kernel) == ("bfloat16", 4, "marlin")
    assert (config.kv_cache_dtype, config.device) == ("fp8_e5m2", None)
    assert config.engine_arguments() == {
        "revision": "main",
        "max_model_len": 1024,
        "enable_prefix_caching": True,
        "enable_chunked_prefill": False,
    }
    assert "trust_remote_code" in " ".join(config.ignored)


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("-q gptq_marlin", "kernel=marlin"),
        ("--quantization gptq", "arg.quantization=gptq"),
        ("--linear-backend exllama --quantization gptq_marlin", "kernel=exllama"),
        ("LLM(linear_backend='machete', quantization=None)", "kernel=machete"),
        ("VLLM_ATTENTION_BACKEND=FLASHINFER vllm serve", "attention=flashinfer"),
        ("--attention-config.backend TRITON_ATTN", "attention=triton_attn"),
        ('os.environ["VLLM_USE_V1"] = "0"\nLLM()', "env.VLLM_USE_V1=0"),
        ("export NCCL_ALGO=Ring\nvllm serve", "env.NCCL_ALGO=Ring"),
        ("docker run -e VLLM_USE_V1=0 vllm/vllm-openai", "env.VLLM_USE_V1=0"),
        ("--no-enable-prefix-caching", "arg.enable_prefix_caching=false"),
        ("--enforce-eager --dtype bf16", "dtype=bf16,arg.enforce_eager=true"),
        ("--gpu-memory-utilization .9", "arg.gpu_memory_utilization=0.9"),
        ("--rope-theta 500 -O3", 'arg.hf_overrides={"rope_theta":500},arg.optimization_level=3'),
    ],
)
def test_settings_find_their_place(text, pairs):
    assert parse(text) == parse(f"engine=vllm,{pairs}")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("vllm serve m --trust-remote-code", "trust-remote-code"),
        ("LLM('m', trust_remote_code=True)", "trust_remote_code"),
        ("/opt/other/python -m vllm.entrypoints.api_server --model m", "/opt/other/python"),
        ("LD_PRELOAD=x.so vllm serve m", "LD_PRELOAD"),
        ("vllm serve m --worker-cls a.B", "worker-cls"),
        ("vllm serve m --download-dir /x", "download-dir"),
        ("vllm serve m --distributed-executor-backend a.B", "distributed-executor-backend"),
        ("""vllm serve m -cc '{"backend": "a.b"}'""", "compilation_config.backend"),
        ("vllm serve m --attention-backend org/kernel", "attention-backend"),
        ("vllm serve m --disable-prefix-caching", "disable-prefix-caching"),
        ("vllm serve m -tp $GPUS", "-tp"),
        ("LLM('m', dtype=args.dtype, **more)", "dtype"),
    ],
)
def test_a_paste_is_not_consent(text, named):
    config = parse(text)
    assert str(config) == "model=m,engine=vllm"
    assert named in " ".join(config.ignored)
    assert named in understood(config)


def test_nothing_pasted_runs(tmp_path):
    mark = tmp_path / "ran"
    for text in (f"vllm serve $(touch {mark}); touch {mark}", f"LLM(open('{mark}', 'w').name)"):
        assert parse(text).model is None
    assert not mark.exists()


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve org/m --api-key hunter2",
        "vllm serve --api_key=hunter2 org/m",
        "vllm serve org/m --api-key \\\n  first 'hunter2 too' --port 1",
        "HF_TOKEN=hunter2 vllm serve org/m",
        'docker run --env "HUGGING_FACE_HUB_TOKEN=hunter2" vllm/vllm-openai --model org/m',
        "vllm serve org/m & curl -H 'Authorization: Bearer hunter2' x",
        "hf auth login --token hunter2\nvllm serve org/m",
        "os.environ['HF_TOKEN'] = 'hunter2'\nLLM('org/m', hf_token=\"hunter2\")",
    ],
)
def test_secrets_are_stripped(text):
    config = parse(text)
    assert config.model == "org/m"
    changed = rewrite(config.replace(dtype="bf16"))
    assert "hunter2" not in f"{config!r} {config.pasted} {understood(config)} {changed}"


CHANGES = [
    {"dtype": "bfloat16"},
    {"tp": 1, "dtype": "auto", "kernel": "exllama"},
    {"model": "other/m", "attention": "flashinfer", "kv_cache_dtype": "fp8"},
    {"args": {"enforce_eager": True, "seed": 3}, "env": {"VLLM_BATCH_INVARIANT": "1"}},
]


@pytest.mark.parametrize("text", [*SPELLINGS, NEW_LOG, "LLM()", "--no-enforce-eager -q marlin"])
def test_a_rewritten_command_says_what_the_config_says(text):
    for changes in CHANGES:
        changed = parse(text).replace(**changes)
        assert parse(rewrite(changed)) == changed


def test_a_rewrite_is_the_users_own_command():
    command = "A=1 vllm serve m \\\n  --dtype half \\\n  --port 80 > log"
    assert rewrite(parse(command)) == command
    assert rewrite(parse(command).replace(dtype="bf16")) == command.replace("half", "bfloat16")
    call = rewrite(parse("LLM('m', tensor_parallel_size=2)").replace(tp=1, dtype="bf16"))
    assert ast.unparse(ast.parse(call)) == "LLM('m', dtype='bfloat16')"
    assert rewrite(parse(OLD_LOG)).startswith("vllm serve org/m --dtype float16")
    assert "no setting for keep_fp32=lm_head" in rewrite(
        parse(command).replace(keep_fp32="lm_head")
    )


def test_pairs_are_not_a_paste():
    config = parse("dtype=fp16,arg.note=--flag")
    assert (config.engine, config.ignored, config.pasted) == ("transformers", (), None)
    assert rewrite(config) is None


def test_a_wrong_value_is_refused():
    with pytest.raises(wb.UsageError, match="Did you mean 'float16'"):
        parse("vllm serve m --dtype flaot16")


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from([*SPELLINGS, NEW_LOG]), st.data())
def test_a_mangled_paste_is_read_or_refused(text, data):
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    noise = data.draw(st.text(" \n\\'\"(){}[]$=,-#;`x1", max_size=4))
    try:
        config = parse(text[:start] + noise + text[end:])
    except wb.UsageError:
        return
    assert parse(str(config)) == config
    assert config.pasted is None or "bfloat16" in rewrite(config.replace(dtype="bf16"))
