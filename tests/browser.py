"""Headless Chromium, a JupyterLab for it to drive, and results to show in them."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import torch
from playwright.sync_api import expect, sync_playwright

import workbench as wb
from benchmarks.models import base, prompts, variant

PATIENCE = 180_000  # milliseconds, for a loaded machine
LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 844}
OVERFLOWS = "model.layers.1.mlp.down_proj"
LONG_KERNEL = "PerTensorTorchFP8ScaledMMLinearKernel (a planted name, and a long one)"
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]


def overflowing(dtype="float32"):
    """A tiny Llama whose weights all fit in float16, and one of whose outputs does not."""
    model = variant("llama", dtype)
    mlp = model.model.layers[1].mlp
    with torch.no_grad():
        mlp.up_proj.weight.mul_(512)
        mlp.down_proj.weight.mul_(512)
    return model


def rerouted():
    """Planted in layer 1: a wrong expert 2, a bent router, and a claim of expert parallelism."""
    broken = variant("mixtral")
    broken.model.layers[1].mlp.experts.down_proj.data[2] *= 1.5
    broken.model.layers[1].mlp.gate.weight.data[0] *= 0.3
    broken.workbench_labels = ["planted fault"]
    a = wb.capture(base("mixtral"), prompts=prompts("mixtral"), new_tokens=2)
    b = wb.capture(broken, follow=a)
    said = {"expert_ranks": (0, 0, 1, 1), "kernel": LONG_KERNEL}
    modules = [replace(m, **said) if m.name.endswith("experts") else m for m in b.manifest.modules]
    b.manifest = replace(b.manifest, modules=modules)
    vars(b).pop("modules", None)
    return wb.compare(a, b, replay=False)


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is not installed. Run scripts/install-browser."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET, timeout=PATIENCE)
        try:
            yield browser
        finally:
            browser.close()


def write_notebook(path, *sources):
    empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [{**empty, "id": f"cell{n}", "source": source} for n, source in enumerate(sources)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}}
    path.write_text(json.dumps({**notebook, "cells": cells}))


@contextmanager
def jupyterlab(folder):
    """Serve `folder` on 127.0.0.1, with settings of its own. Gives a notebook's address."""
    home, token = folder / ".jupyter", secrets.token_hex(16)
    settings = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    places = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    variables = {name: str(home / place) for name, place in places.items()}
    command = [
        *(
            sys.executable,
            "-m",
            "jupyterlab",
            "--no-browser",
            "--allow-root",
            "--expose-app-in-browser",
        ),
        *(
            "--ip=127.0.0.1",
            "--port=0",
            "--LabApp.news_url=",
            "--LabApp.extension_manager=readonly",
        ),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    with (folder / ".server.log").open("wb") as log:
        environment = {**os.environ, **variables, "JUPYTER_TOKEN": token}
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        port = _port(server, home / "runtime" / f"jpserver-{server.pid}.json", folder)
        yield lambda name: f"http://127.0.0.1:{port}/lab/tree/{name}?token={token}"
    finally:
        server.terminate()
        try:
            server.wait(60)
        except subprocess.TimeoutExpired:
            server.kill()


def _port(server, announcement, folder):
    deadline = time.monotonic() + PATIENCE / 1000
    while server.poll() is None and time.monotonic() < deadline:
        if announcement.exists() and announcement.read_text().endswith("}"):
            return json.loads(announcement.read_text())["port"]
        time.sleep(0.2)
    raise AssertionError(f"JupyterLab did not start:\n{(folder / '.server.log').read_text()}")


def run_notebook(page, address):
    """Open a notebook, and run its cells once its kernel is ready."""
    page.set_default_timeout(PATIENCE)
    page.goto(address)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")


def says(locator, text):
    expect(locator).to_contain_text(text, timeout=PATIENCE)


def point(page, chart, column, columns, row=0, rows=1, click=False):
    """Hover over one cell of one of the explorer's charts, or click it."""
    area = page.locator(f".wb-x-{chart} .u-over")
    area.evaluate("area => area.scrollIntoView({block: 'center'})")
    box = area.bounding_box()
    place = {"x": box["width"] * (column + 0.5) / columns, "y": box["height"] * (row + 0.5) / rows}
    (area.click if click else area.hover)(position=place)
