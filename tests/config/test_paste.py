import ast
import dataclasses
import re
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.conftest import ROOT
from workbench.config.paste import rewrite, understood
from workbench.engines.vllm import unapplied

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
    'compilation_config={"level":3,"cache_dir":"/x","capture_sizes":[256,248]}'
)
CHOICES = (
    "vllm-1  | (APIServer pid=7) INFO 03-02 10:11:12 [utils.py:261] non-default args: {"
    "'model_tag': 'org/m', 'api_key': ['hunter2'], 'dtype': 'half', 'max_model_len': 4096, "
    "'hf_token': True, "
    "'tensor_parallel_size': 2}\nvllm-1  | (APIServer pid=7) INFO 03-02 10:11:13 Resolved: Llama"
)
NAMESPACE = (
    "INFO 06-14 10:21:19 api_server.py:178] args: Namespace(subparser='serve', model_tag='org/m', "
    "host=None, port=8000, allowed_origins=['*'], api_key='hunter2', model='facebook/opt-125m', "
    "config_format=<ConfigFormat.AUTO: 'auto'>, dtype='half', max_model_len=4096, "
    "guided_decoding_backend='outlines', worker_use_ray=False, tensor_parallel_size=2, "
    "block_size=16, enable_prefix_caching=False, use_v2_block_manager=True, swap_space=4, "
    "gpu_memory_utilization=0.9, max_num_seqs=256, max_seq_len_to_capture=8192, enable_lora=False, "
    "max_lora_rank=16, max_prompt_adapter_token=0, spec_decoding_acceptance_method="
    "'rejection_sampler', from_some_fork=None, dispatch_function=<function serve at 0x7f3d>)"
)
# What vLLM 0.33's parser makes of `vllm serve org/m`.
DEFAULTS = (ROOT / "tests" / "fixtures" / "vllm-0.33-defaults.log").read_text()
PAIRS = "pretrained=org/m,dtype=half,tensor_parallel_size=2,max_length=4096"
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
    CHOICES,
    NAMESPACE,
    f'docker run -e HF_HOME=/c --entrypoint bash me/image -c "cd /; vllm serve org/m {FLAGS}"',
    f"docker run --rm --gpus all --ulimit memlock=-1 me/image --model org/m {FLAGS}",
    f"VLLM_USE_V1=1 VLLM_LOGGING_LEVEL=DEBUG vllm serve org/m {FLAGS} -dcp 1",
    f"vllm serve --headless org/m {FLAGS} --no-enable-lora --tool-call-parser hermes\ncurl x --get",
    f"vllm serve org/m {FLAGS} &\nlm_eval --model local-completions --model_args base_url=x",
    f"lm_eval --model vllm --model_args {PAIRS} --tasks gsm8k --batch_size auto --seed 1",
    f"python -m lm_eval run --model vllm --model_args {PAIRS.replace(',', ' ')} --tasks a b",
    """lm-eval --model=vllm --model_args '{"pretrained": "org/m", "dtype": "half",
    "tensor_parallel_size": 2, "max_model_len": 4096}'""",
]


@pytest.mark.parametrize("text", SPELLINGS)
def test_every_spelling_reads_the_same(text):
    config = parse(text)
    image = re.search(r"(vllm/vllm-openai|me/image)\S*", text)
    wanted = WANTED.replace(image=image and image[0])
    assert config == wanted
    assert hash(config) == hash(wanted)
    assert parse(str(config)) == config


def test_a_log_line_keeps_only_what_can_be_passed_back():
    config = parse(NEW_LOG)
    assert (config.dtype, config.tp, config.kernel) == ("bfloat16", 4, None)
    assert (config.kv_cache_dtype, config.device) == ("fp8_e5m2", None)
    assert config.engine_arguments() == {
        "quantization": "gptq_marlin",
        "max_model_len": 1024,
        "enable_chunked_prefill": False,
    }
    assert "trust_remote_code" in " ".join(config.ignored)
    assert not config.unapplied
    assert parse(NEW_LOG.replace('"level":3', '"level":0')) != config


def test_a_list_of_defaults_sets_nothing():
    assert parse(DEFAULTS) == parse("vllm serve org/m")


@pytest.mark.parametrize(
    ("default", "chosen", "flags"),
    [
        ("enable_prefix_caching=None", "enable_prefix_caching=False", "--disable-prefix-caching"),
        ("disable_cascade_attn=None", "disable_cascade_attn=False", "--no-disable-cascade-attn"),
        ("block_size=None", "block_size=16", "--block-size 16"),
        ("swa_bounded_replay=True", "swa_bounded_replay=False", "--no-swa-bounded-replay"),
        ("enable_lora=None", "enable_lora=True", "--enable-lora"),
        ("headless=False", "brand_new=7", "--brand-new 7"),
        ("OptimizationLevel.O2: 2", "OptimizationLevel.O0: 0", "-O0"),
        ("'mode': None", "'mode': <CompilationMode.NONE: 0>", "-cc.mode 0"),
        ("'pass_config': {}", "'pass_config': {'x': False}", "-cc.pass_config.x false"),
        ("(backend=None", "(backend=<Backends.FLASHINFER: 'a.B'>", "-ac.backend flashinfer"),
    ],
)
def test_a_choice_among_the_defaults_is_found(default, chosen, flags):
    config = parse(DEFAULTS.replace(default, chosen, 1))
    assert config == parse(f"vllm serve org/m {flags}") != parse("vllm serve org/m")
    assert parse(rewrite(config)) == config


def test_no_flag_of_vllm_is_passed_over_or_taken_for_another():
    call = ast.parse(re.sub("<[^<>]*>", "0", DEFAULTS.partition(": ")[2]), mode="eval").body
    names, plain = {keyword.arg for keyword in call.keywords}, parse("vllm serve m")
    for name in names - {"model", "model_tag", "dtype"}:
        config = parse(f"LLM('m', {name}=7)")
        assert config != plain or config.ignored, name
        assert {*config.args, *config.unapplied} <= {name, "compilation_config"}, name


@pytest.mark.parametrize("text", [CHOICES, NAMESPACE, OLD_LOG], ids=["choices", "all", "engine"])
def test_a_wrapped_log_line_reads_the_same(text):
    line = text.splitlines()[0]
    for width in range(50, 130, 3):
        cut = "\r\n".join(line[at : at + width] for at in range(0, len(line), width))
        for wrapped in (cut, textwrap.fill(line, width)):
            assert parse(wrapped) == WANTED, wrapped
            assert "hunter2" not in parse(wrapped).pasted.replace("\n", "")


def test_a_wrapped_command_reads_the_same_or_is_refused():
    command, refused = f"vllm serve org/m {FLAGS} --api-key hunter2 --port 80", []
    for at in range(1, len(command)):
        try:
            assert parse(f"{command[:at]}\n{command[at:]}") == WANTED, at
        except wb.UsageError as error:
            refused.append(str(error))
    assert 0 < len(refused) < len(command) / 2
    assert all("Line 2" in message and "hunter" not in message for message in refused)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("""vllm serve m -sc '{"method": "ngram", "tokens": N}'""", "speculative_config"),
        ("vllm serve m --speculative-config.tokens N", "speculative_config"),
        ("vllm serve m --lora-modules a=x b=yN", "lora_modules"),
        ("vllm serve m -pcp N", "prefill_context_parallel_size"),
        ("vllm serve m --config N.yaml", "config"),
        ("vllm serve m --tokenizer org/N", "tokenizer"),
        ("vllm serve m --not-invented-yet fastN", "not_invented_yet"),
        ("vllm serve m --hf-overrides.architectures XN", "hf_overrides"),
        ("vllm serve m -tp $GPUSN", "tensor_parallel_size"),
        ("vllm serve m $MOREN", "unread"),
        ("vllm serve m; vllm serve m -tp N", "unread"),
        ("source N.sh\nvllm serve m", "unread"),
        ("LLM('m', **moreN)", "unread"),
        ("VLLM_NOT_INVENTED_YET=N vllm serve m", "VLLM_NOT_INVENTED_YET"),
        ("export SOME_LIBRARY=N\nvllm serve m", "SOME_LIBRARY"),
        ("os.environ.setdefault('NCCL_BUFFSIZE', 'N')\nLLM('m')", "NCCL_BUFFSIZE"),
        ("non-default args: {'model': 'm', 'a': [Adapter(rank=N)]}", "a"),
        ("lm_eval --model vllm --model_args pretrained=m --gen_kwargs top_k=N", "gen_kwargs"),
    ],
)
def test_what_is_not_applied_still_tells_sides_apart(template, name):
    one, other = (parse(re.sub(r"N\b", number, template)) for number in "23")
    assert list(one.unapplied) == [name]
    assert one != other
    assert str(one.replace(unapplied={})) == "model=m,engine=vllm"
    assert parse(str(one)) == one
    assert "Not applied" in understood(one)
    assert len(unapplied.find(one, RUN)) == 1


def test_a_log_line_that_is_cut_off_is_a_gap():
    config = parse(NAMESPACE.partition("tensor_parallel_size=2")[0] + "tensor_parallel_size=1")
    assert (config.dtype, list(config.unapplied)) == ("float16", ["unread"])
    assert list(parse(NEW_LOG[:-3]).unapplied) == ["compilation_config"]


RUN = unapplied.Run(
    arguments=set(re.findall(r"(\w+)=", DEFAULTS)),
    variables={"VLLM_USE_DEEP_GEMM", "VLLM_ROCM_USE_AITER"},
    platform="cuda",
    unmet={"chunked_prefill": "none was cut", "prefix_cache": "none hit it"},
    drafts=0,
    has_code=False,
)


@pytest.mark.parametrize(
    ("text", "gap", "covered_by"),
    [
        ("--enable-chunked-prefill", "enable_chunked_prefill", {"unmet": {}}),
        ("""vllm serve -sc '{"method": "ngram"}'""", "speculative_config", {"drafts": 1}),
        ("engine=vllm,conditions=prefix_cache", "prefix_cache", {"unmet": {}}),
        ("VLLM_ROCM_USE_AITER=1 vllm serve", "VLLM_ROCM_USE_AITER", {"platform": "rocm"}),
        ("VLLM_USE_V1=0 vllm serve", "VLLM_USE_V1", {"variables": {"VLLM_USE_V1"}}),
        ("--calculate-kv-scales", "calculate_kv_scales", {"arguments": {"calculate_kv_scales"}}),
        ("LLM(enable_prefix_caching=True)", "enable_prefix_caching", {"unmet": {}}),
        ("engine=vllm,arg.enable_lora=true", "enable_lora", None),
        ("arg.decode_context_parallel_size=2", "decode_context_parallel_size", None),
    ],
)
def test_what_is_passed_on_and_never_acts_is_a_gap(text, gap, covered_by):
    assert list(unapplied.find(parse(text), RUN)) == [gap]
    if covered_by:
        assert not unapplied.find(parse(text), dataclasses.replace(RUN, **covered_by))


def test_a_gap_depends_on_the_machine_and_the_checkpoint():
    config = parse("VLLM_USE_DEEP_GEMM=0 vllm serve -O3 --trust-remote-code -pp 2 -dp 2 -ep")
    assert not unapplied.find(config, RUN)
    found = unapplied.find(config, dataclasses.replace(RUN, platform="cpu", has_code=True))
    assert list(found) == ["optimization_level", "VLLM_USE_DEEP_GEMM", "--trust-remote-code"]


@pytest.mark.parametrize(
    ("text", "engine"),
    [
        ("python3 -m sglang.bench_one_batch --model-path org/m --tp 2", "SGLang"),
        ("lm_eval --model sglang --model_args pretrained=org/m", "SGLang"),
        ("$ trtllm-serve org/m --tp_size 2", "TensorRT-LLM"),
        ("from tensorrt_llm import LLM\nLLM('org/m')", "TensorRT-LLM"),
        ("./build/bin/llama-bench -m m.gguf", "llama.cpp"),
        ("lm_eval --model hf --model_args pretrained=org/m", "transformers"),
    ],
)
def test_another_engine_is_named_and_refused(text, engine):
    with pytest.raises(wb.UsageError, match=f"is for [^,]*{engine}[^,]*, whose settings"):
        parse(text)


def test_a_model_may_be_named_after_another_engine():
    for model in ("lmsys/sglang-EAGLE", "org/llama-server-7b"):
        assert parse(f"--model {model}").model == model


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("-q gptq_marlin", "arg.quantization=gptq_marlin"),
        ("-pp 2 -dp 4", "arg.pipeline_parallel_size=2,arg.data_parallel_size=4"),
        ("""--kernel-config '{"moe_backend": "triton"}'""", "arg.moe_backend=triton"),
        ("--enable-sliding-window", "arg.disable_sliding_window=false"),
        ("export NCCL_ALGO=Ring\nLLM(rope_scaling=None)", "env.NCCL_ALGO=Ring"),
        ("--quantization gptq", "arg.quantization=gptq"),
        ("--linear-backend exllama", "kernel=exllama"),
        ("LLM(linear_backend='machete', quantization=None)", "kernel=machete"),
        ("VLLM_ATTENTION_BACKEND=FLASHINFER vllm serve", "attention=flashinfer"),
        ("--attention-config.backend TRITON_ATTN", "attention=triton_attn"),
        ('os.environ["VLLM_USE_V1"] = "0"\nLLM()', "env.VLLM_USE_V1=0"),
        ("export NCCL_ALGO=Ring\nvllm serve", "env.NCCL_ALGO=Ring"),
        (
            "docker run -e VLLM_USE_V1=0 vllm/vllm-openai",
            "image=vllm/vllm-openai,env.VLLM_USE_V1=0",
        ),
        ("export NCCL_ALGO=Ring\nunset NCCL_ALGO\nvllm serve -tp 2", "tp=2"),
        ("export NCCL_ALGO=Ring\nenv -u NCCL_ALGO vllm serve -tp 2", "tp=2"),
        ("unset NCCL_ALGO\nexport NCCL_ALGO=Ring\nvllm serve", "env.NCCL_ALGO=Ring"),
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
        ("vllm serve m --generation-config /x", "generation-config"),
        ("vllm serve m -tp $GPUS", "-tp"),
        ("LLM('m', dtype=args.dtype, **more)", "dtype"),
    ],
)
def test_a_paste_is_not_consent(text, named):
    config = parse(text)
    assert str(config.replace(unapplied={})) == "model=m,engine=vllm"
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
        "vllm serve org/m --api-key\nhunter2",
        "VLLM_NEW_SECRET=hunter2 vllm serve org/m",
        """vllm serve org/m --kv-transfer-config '{"password": "hunter2"}'""",
        "lm_eval --model vllm --model_args pretrained=org/m,token=hunter2",
        CHOICES,
        NAMESPACE,
        "hf auth login --token hunter2\nvllm serve org/m",
        "os.environ['HF_TOKEN'] = 'hunter2'\nLLM('org/m', hf_token=\"hunter2\")",
    ],
)
def test_secrets_are_stripped(text):
    config = parse(text)
    assert config.model == "org/m"
    changed = rewrite(config.replace(dtype="bf16"))
    assert "hunter2" not in f"{config!r} {config.pasted} {understood(config)} {changed}"


def test_the_value_of_an_unknown_name_stays_out_of_the_side():
    config = parse("MY_PAT=hunter2 vllm serve m --sign-with hunter2 --tokenizer /home/bob/t")
    assert len(config.unapplied) == 3
    assert not re.search("hunter2|bob", f"{config} {config!r} {understood(config)}")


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
    evaluation = "lm_eval --model vllm --model_args pretrained=m,dtype=half --tasks gsm8k"
    changed = parse(evaluation).replace(dtype="bf16")
    assert rewrite(changed) == evaluation.replace("half", "bfloat16")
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


@pytest.mark.parametrize(
    "text",
    [
        "docker run -v ./llama.py:/usr/lib/python3/dist-packages/vllm/llama.py vllm/vllm-openai m",
        "torch.backends.cuda.matmul.allow_tf32 = True\nLLM('m')",
    ],
)
def test_code_that_changes_the_engine_is_a_gap(text):
    assert "unread" in parse(text).unapplied


EVALUATION = "lm_eval --model vllm --tasks gsm8k --model_args pretrained=m"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f"{EVALUATION},add_bos_token=False", "add_bos_token"),
        (f"{EVALUATION},add_bos_token=True", "add_bos_token"),
        (f"{EVALUATION} -C settings.yaml", "config"),
        (f"{EVALUATION} --batch_size $SIZE", "batch_size"),
        ("vllm serve m --cohere-format cmd3", "cohere_format"),
        (
            "vllm serve m --exclude-tools-when-tool-choice-none",
            "exclude_tools_when_tool_choice_none",
        ),
        ("vllm serve --enable-prompt-embeds m", "enable_prompt_embeds"),
        ("vllm serve m --safetensors-load-strategy torchao", "safetensors_load_strategy"),
        ("vllm serve m --tool-parser-plugin patch.py", "tool_parser_plugin"),
        ("vllm serve m --prefix-caching-hash-algo builtin", "prefix_caching_hash_algo"),
        ("vllm serve m --guided-decoding-backend outlines", "guided_decoding_backend"),
        ("VLLM_USE_MODELSCOPE=true vllm serve m", "VLLM_USE_MODELSCOPE"),
        ("TORCH_CUDA_ARCH_LIST=8.0 vllm serve m", "TORCH_CUDA_ARCH_LIST"),
        ("HF_DEACTIVATE_ASYNC_LOAD=1 vllm serve m", "HF_DEACTIVATE_ASYNC_LOAD"),
        ("_FORK_SWITCH=1 vllm serve m", "_FORK_SWITCH"),
    ],
)
def test_what_can_change_tokens_or_logits_is_never_harmless(text, name):
    config = parse(text)
    assert (config.model, list(config.unapplied)) == ("m", [name])
    assert len(unapplied.find(config, RUN)) == 1


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        (f"{EVALUATION} -b 1", "arg.max_num_seqs=1"),
        (f"{EVALUATION} --batch_size auto:4 --max_batch_size 8", "arg.max_num_seqs=8"),
        (f"{EVALUATION},max_num_seqs=64,max_batch_size=2", "arg.max_num_seqs=64"),
        (f"{EVALUATION},max_num_seqs=64 --batch_size 4", "arg.max_num_seqs=4"),
        (f"{EVALUATION},max_num_seqs=4 --batch_size 64", "arg.max_num_seqs=4"),
        ("OMP_NUM_THREADS=4 vllm serve m", "env.OMP_NUM_THREADS=4"),
        (OLD_LOG.replace("seed=0", "device_config=cpu").replace("org/m", "m"), None),
    ],
)
def test_batch_sizes_threads_and_devices_are_applied(text, pairs):
    pairs = pairs or "dtype=half,tp=2,device=cpu,arg.max_model_len=4096"
    assert parse(text) == parse(f"model=m,engine=vllm,{pairs}")
    assert parse(rewrite(changed := parse(text).replace(dtype="bf16"))) == changed


@pytest.mark.parametrize(
    "text",
    [
        "HF_HOME=/c HF_HUB_OFFLINE=1 HTTPS_PROXY=p no_proxy=q CUDA_VISIBLE_DEVICES=1 vllm serve /m",
        "VLLM_USE_MODELSCOPE=true vllm serve /m --safetensors-load-strategy eager",
        "vllm serve /m --enable-auto-tool-choice --tool-call-parser a --reasoning-parser b",
        "lm_eval -M vllm -a pretrained=/m,max_gen_toks=9 -t a -f 5 -L 9 -b auto -c db -o out -s",
    ],
)
def test_an_ordinary_command_has_no_gap(text):
    assert parse(text) == parse("vllm serve /m")


@pytest.mark.parametrize(
    ("image", "gaps"),
    [
        *((f"vllm/vllm-openai{tag}", 0) for tag in ("", ":latest", ":v0.33.0")),
        *((f"vllm/vllm-openai{tag}", 1) for tag in (":v0.3", ":nightly", "@sha256:1")),
        ("me/patched:v0.33.0", 1),
    ],
)
def test_the_installed_release_stands_only_for_its_own_image(monkeypatch, image, gaps):
    monkeypatch.setattr(unapplied.metadata, "version", lambda name: "0.33.0+cpu")
    config = parse(str(parse(f"docker run {image} --model m")))
    assert len(unapplied.find(config, RUN)) == gaps
