"""Containers, compose files and trainers' commands."""

import textwrap

import pytest

import workbench as wb
from benchmarks.models import variant
from tests.conftest import IDS
from workbench.config.paste import rewrite

parse = wb.Config.parse
IMAGE = "vllm/vllm-openai:v0.9.1"
FLAGS = """--model /models/big -tp 2 --hf-overrides '{"rope_theta":5}'"""
WANTED = parse(
    f"model=./weights/big,engine=vllm,tp=2,image={IMAGE},env.VLLM_USE_DEEP_GEMM=0,"
    'arg.hf_overrides={"rope_theta":5}'
)
COMPOSE = f"""\
x-shared: &shared
  ipc: host
services:
  web:
    image: nginx
    command: nginx -g 'daemon off;'
  llm:
    <<: *shared
    image: {IMAGE}
    ports: [8000:22]
    volumes:
      - ./weights:/models:ro
    environment:
      VLLM_USE_DEEP_GEMM: 0
      HF_TOKEN: hunter2
    command: {FLAGS}
"""
AS_LIST = """[--model, /models/big, -tp, 2, '--hf-overrides={"rope_theta": 5}']"""
FORMS = [
    COMPOSE,
    f"```yaml\n{textwrap.indent(COMPOSE, '  ')}```".replace("\n", "\r\n"),
    textwrap.indent(COMPOSE, "    "),
    COMPOSE.partition("*shared\n")[2],
    COMPOSE.replace(FLAGS, AS_LIST),
    COMPOSE.replace(FLAGS, ">\n      " + FLAGS.replace(" -", "\n      -")),
    COMPOSE.replace(FLAGS, "|\n      " + FLAGS.replace(" -", " \\\n        -")),
    COMPOSE.replace("-tp 2", "-tp ${GPUS:-2} --api-key hunter2"),
    COMPOSE.replace("command: --model", "entrypoint: [vllm, serve]\n    command:"),
    COMPOSE.replace(FLAGS, f"\n      - |\n        vllm serve {FLAGS}\n    entrypoint: bash -c"),
    COMPOSE.replace("VLLM_USE_DEEP_GEMM: ", "- VLLM_USE_DEEP_GEMM=").replace(
        "HF_TOKEN: ", "- HF_TOKEN="
    ),
    COMPOSE.replace("./weights:/models:ro", "{type: bind, source: ./weights, target: /models}"),
    f"docker run -itP -v ./weights/:/models -e VLLM_USE_DEEP_GEMM=0 '{IMAGE}' {FLAGS}",
    "docker run -e VLLM_USE_DEEP_GEMM=0 -v /vllm/vllm-cache:/c -v /other:/models "
    f"--mount type=bind,src=./weights/big,dst=/models/big -p80:80 {IMAGE} {FLAGS}",
]


@pytest.mark.parametrize("text", FORMS, ids=range(len(FORMS)))
def test_every_form_of_a_container_reads_the_same(text):
    config = parse(text)
    assert config == WANTED == parse(str(config))
    assert "hunter2" not in config.pasted
    assert parse(rewrite(changed := config.replace(dtype="bf16", tp=1))) == changed


@pytest.mark.parametrize(
    ("old", "new", "gap"),
    [
        ("-tp 2", "-tp ${GPUS}", "tensor_parallel_size"),
        ("GEMM: 0", "GEMM:", "VLLM_USE_DEEP_GEMM"),
        ("ports:", "env_file: .env\n    ports:", "unread"),
        ("ports:", "entrypoint: /start.sh\n    ports:", "unread"),
        (":ro", ":ro\n      - ./config.json:/models/big/config.json", "unread"),
        (":ro", ":ro\n      - ./fix:/usr/lib/python3/dist-packages/vllm", "unread"),
    ],
)
def test_what_a_compose_file_does_not_show_is_a_gap(old, new, gap):
    assert list(parse(COMPOSE.replace(old, new)).unapplied) == [gap]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (f"{COMPOSE}  two:\n    image: {IMAGE}\n", "compose file.*llm, two"),
        (COMPOSE.replace("    ports", "   ports"), "compose file.*line 10"),
        (COMPOSE.replace("ports: [8000:22]", "extends: base"), "compose file.*extends"),
        (COMPOSE.replace(FLAGS, "[--hf-overrides, {a: 1}]"), "compose file.*quotes"),
        (COMPOSE.partition("  llm:")[0], "compose file.*none of"),
        (COMPOSE.replace(IMAGE, "lmsysorg/sglang"), "SGLang"),
        (f"containers:\n- image: {IMAGE}\n  args: [--model, m]", "Kubernetes"),
        ("python3 -m verl.trainer.main_ppo --config-name ppo data.train_batch_size=8", "for verl"),
        ("python -m recipe.dapo.main actor_rollout_ref.rollout.name=vllm", "for verl"),
        ("python -m openrlhf.cli.train_ppo_ray --pretrain m --vllm_num_engines 2", "for OpenRLHF"),
    ],
    ids=range(10),
)
def test_what_is_not_read_is_refused_by_name(text, named):
    with pytest.raises(wb.UsageError, match=named) as refusal:
        parse(text)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "template",
    [
        "docker run vllm/vllm-openai:v0.N --model m",
        "docker run --gpus all me/image:N --model m",
        "TAG=N\ndocker run me/image:$TAG vllm serve m",
        "docker run me/image:N bash -c 'vllm serve m -tp 2'",
        "docker run -v /data/N:/model vllm/vllm-openai --model /model",
        "docker run -v $PWD/N:/data vllm/vllm-openai /data/m",
        "docker run --volume=weightsN:/data vllm/vllm-openai /data/m",
        "docker run -v /data/N:/w -w /w vllm/vllm-openai ./m",
        "docker run -v /data/N:/vllm-workspace/m vllm/vllm-openai m",
        "docker run -v /data/N:/m me/image lm_eval --model vllm --model_args pretrained=/m",
    ],
)
def test_another_image_or_mounted_model_is_another_side(template):
    one, other = (parse(template.replace("N", number)) for number in "12")
    assert parse(str(one)) == one != other == parse(str(other))
    assert not one.unapplied


def test_the_command_reads_a_compose_file_by_its_path(cli, tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    status, _, said = cli("check", tmp_path / "absent", "--config", tmp_path / "compose.yaml")
    assert status == 2 and str(WANTED) in said


def test_two_images_that_were_never_started_do_not_agree():
    model = variant("llama")
    traces = [wb.capture(model, prompts=IDS, new_tokens=0) for _ in "ab"]
    for tag, status in (("latest", "agree"), ("v0.33.0", "inconclusive")):
        traces[0].manifest.requested["image"] = "vllm/vllm-openai:latest"
        traces[1].manifest.requested["image"] = f"vllm/vllm-openai:{tag}"
        assert wb.compare(*traces).verdict.status == status
