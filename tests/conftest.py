import os
from pathlib import Path

import pytest

import workbench as wb
from benchmarks.faults import FAULTS
from benchmarks.models import base, prompts, variant
from benchmarks.tiny import byte_tokenizer
from workbench.cli import main
from workbench.runner import warm

ROOT = Path(__file__).parents[1]
IDS = [[5, 17, 33, 9, 120, 64, 7, 200, 31, 88, 14, 150], [44, 6, 91]]


# The longest files start first, so that neither core waits for the other at the end.
LONGEST = (
    "notebooks",
    "triage_in_vllm",
    "gptq",
    "ranks_and_kernels",
    "vllm",
    "vllm_families",
    "vllm_kernels",
    "compiled",
    "search",
    "sglang",
    "llama_cpp",
    "formats",
    "accuracy",
    "real_failures",
    "workers",
    "gpu_check",
    "kinds",
    "widget_lab",
    "random_faults",
)


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["WORKBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def every_engine_stays_warm():
    """The tests go back and forth among more environments than a user has."""
    warm._MOST_SERVERS = 6


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny random Llama on disk, with a tokenizer."""
    return save(variant("llama"), tmp_path_factory.mktemp("llama"))


def planted(fault, family="llama", dtype="float32", layer=1, **options):
    """The result of a healthy model against one with a planted fault, and the culprit."""
    broken = variant(family, dtype, "eager")
    culprit = FAULTS[fault].plant(broken, layer)
    options = {"prompts": prompts(family), "new_tokens": 3, **options}
    return wb.compare(base(family), broken, **options), culprit


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Gives its status, standard output and standard error."""

    def run(*words):
        status = main([str(word) for word in words])
        return (status, *capsys.readouterr())

    return run


def gap_codes(result, matters=True):
    return [gap.code for gap in result.gaps if gap.matters == matters]
