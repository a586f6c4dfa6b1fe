"""A long report's size, and how long its clicks take: `python -m benchmarks.explorer`."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

import workbench as wb
from benchmarks.timing import seconds
from benchmarks.tiny import tiny_model

_SHAPE = {"num_hidden_layers": 80, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}
# Milliseconds from a click until the frame after it has been drawn.
_CLICK = """async ([selector, share]) => {
  const area = document.querySelector(selector), box = area.getBoundingClientRect();
  const place = {clientX: box.left + share * box.width, clientY: box.top + share * box.height};
  const start = performance.now();
  area.dispatchEvent(new MouseEvent("click", {...place, bubbles: true}));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""


def long_result(**shape: int) -> wb.Result:
    """A narrow random Llama of 80 layers on 1,032 tokens, with an overflow planted in layer 57."""
    a, b = (tiny_model("llama", max_position_embeddings=1040, **_SHAPE | shape) for _ in "ab")
    b.model.layers[3].mlp.register_forward_hook(lambda module, args, y: y * 1.001)
    b.model.layers[57].mlp.register_forward_hook(lambda module, args, y: y * 1e39)
    b.workbench_labels = ["planted fault: a factor"]
    ids = [3 + 37 * n % 250 for n in range(1032)]
    return wb.compare(a, b, prompts=[ids], new_tokens=1, replay=False)


def main() -> None:
    from tests.browser import LAPTOP, chromium

    result = long_result(hidden_size=256, intermediate_size=256, num_attention_heads=64)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        path = Path(folder) / "report.html"
        took = seconds(lambda: result.to_html(path))
        print(f"| A report of 80 layers | {path.stat().st_size / 1e6:.1f} MB | {took:.1f} s |")
        page = browser.new_page(viewport=LAPTOP)
        page.goto(path.as_uri())
        page.locator(".wb-x-map").scroll_into_view_if_needed()
        for chart in ("divergence", "map", "harm"):
            times = [page.evaluate(_CLICK, [f".wb-x-{chart} .u-over", n / 20]) for n in range(20)]
            middle, most = statistics.median(times), max(times)
            print(f"| A click on its {chart} chart | {middle:.0f} ms | at most {most:.0f} ms |")


if __name__ == "__main__":
    main()
