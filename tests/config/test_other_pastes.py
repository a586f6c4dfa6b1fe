"""Pasted commands of llama.cpp and SGLang."""

import pytest

import workbench as wb


def pairs(text):
    return wb.Config.parse(text).pairs()


LLAMA = {"engine": "llama.cpp", "model": "/m/x.gguf", "arg.gpu_layers": "99"}
SGLANG = {"engine": "sglang", "model": "org/m", "tp": "2"}


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("./build/bin/llama-server -m /m/x.gguf -ngl 99 --port 1 --api-key hunter2hunter2", LLAMA),
        ("$ llama-cli --model /m/x.gguf \\\n --n-gpu-layers 99 -p 'a -c 5' --temp 0 -n -1", LLAMA),
        ("LLAMA_ARG_N_GPU_LAYERS=99 llama-server -m /m/x.gguf --no-webui", LLAMA),
        (
            "llama-server -m /m/x.gguf -ngl 99 -fa -ctk q8_0 -nkvo --no-mmap",
            LLAMA
            | {"arg.flash_attn": "on", "arg.cache_type_k": "q8_0"}
            | {"arg.kv_offload": "false", "arg.mmap": "false"},
        ),
        (
            "GGML_VK_DISABLE_F16=1 llama-server -m /m/x.gguf -fa off -ngl 99",
            LLAMA | {"arg.flash_attn": "off", "env.GGML_VK_DISABLE_F16": "1"},
        ),
        (
            "docker run -v /m:/models org/llama.cpp:server-cuda -m /models/x.gguf -ngl 99",
            LLAMA | {"image": "org/llama.cpp:server-cuda"},
        ),
        ("python3 -m sglang.launch_server --model-path org/m --tp 2 --host 0.0.0.0", SGLANG),
        ("sglang serve --trust-remote-code org/m --tensor-parallel-size=2", SGLANG),
        (
            "docker run --gpus all lmsysorg/sglang:latest python3 -m sglang.launch_server "
            "--model org/m --tp-size 2 --disable-radix-cache --attention-backend fa3",
            SGLANG
            | {"image": "lmsysorg/sglang:latest", "attention": "fa3"}
            | {"arg.disable_radix_cache": "true"},
        ),
        (
            "[2026-01-01] server_args=ServerArgs(model_path='org/m', tokenizer_path='org/m', "
            "dtype='auto', quantization=None, port=30000, tp_size=2, dp_size=1, page_size=16, "
            "api_key='hunter2hunter2', hicache_ratio=2.0, enable_lora=False)",
            SGLANG | {"arg.page_size": "16"},
        ),
        ("server_args={'model_path': 'org/m', 'tp_size': 2, 'log_level': 'info'}", SGLANG),
    ],
)
def test_a_paste_gives_its_settings(text, wanted):
    assert pairs(text) == wanted and "hunter2" not in wb.Config.parse(text).pasted


@pytest.mark.parametrize(
    ("text", "gaps"),
    [
        (
            "LD_PRELOAD=/x.so GGML_BACKEND_PATH=/y.so llama-server -m x.gguf --rpc 10.0.0.1:5 "
            "--lora a.gguf --override-kv a=int:1 -md d.gguf -ctk /etc/x --new-flag",
            "LD_PRELOAD GGML_BACKEND_PATH rpc lora override_kv md ctk new_flag",
        ),
        (
            "SGLANG_PLUGINS=evil sglang serve org/m --forward-hooks '[{}]' --dp 2 --delete-ckpt-"
            """after-loading --json-model-override-args '{"auto_map": {}}'""",
            "SGLANG_PLUGINS forward_hooks dp delete_ckpt_after_loading json_model_override_args",
        ),
    ],
)
def test_what_names_code_a_file_or_an_address_is_a_gap(text, gaps):
    config = wb.Config.parse(text)
    assert {*config.unapplied} == {*gaps.split()} and not (config.args or config.env)


def test_llama_cpps_container_may_be_set_up_by_variables_alone():
    paste = "docker run -v /d:/m -e LLAMA_ARG_MODEL=/m/x.gguf ghcr.io/ggml-org/llama.cpp:server"
    config = wb.Config.parse(paste)
    assert (config.engine, config.model) == ("llama.cpp", "/d/x.gguf")
