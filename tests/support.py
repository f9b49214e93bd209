"""What the test files share: the one list of back ends, and the tiny models."""

import functools
import html
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import dlmfast
from dlmfast.ops import backends
from dlmfast.ops.buffers import filter_row

DATA = Path(__file__).parent / "data"
CHECKPOINTS = DATA / "checkpoints"
FAMILIES = ["llada-tiny", "dream-tiny"]
HAS_GPU = torch.cuda.is_available()

HOST_BACKENDS = ["torch", "cpu"]
# Without a GPU, `triton` is the interpreter. `pytest -m kernels` selects its cases.
BACKENDS = [*HOST_BACKENDS, pytest.param("triton", marks=pytest.mark.kernels)]

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
needs_browser = pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium")


def browse(page, script):
    """Adds a script to the page, opens it 1,280 pixels wide, and reads the JSON that the script leaves as its body."""
    page.write_text(page.read_text("utf-8").replace("</body>", f"<script>{script}</script></body>"), "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = [BROWSER, *flags, "--window-size=1280,900", f"--user-data-dir={page.parent / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.JSONDecoder().raw_decode(html.unescape(dom.split("<body>")[1]))[0]


def device_of(backend):
    return torch.device("cuda" if backend == "triton" and HAS_GPU else "cpu")


def interpreted(backend):
    return backend == "triton" and not HAS_GPU


@functools.cache
def loaded(name, backend="cpu"):
    return dlmfast.load(CHECKPOINTS / name, device=device_of(backend))


def tiny(name, backend="cpu"):
    return loaded(name, "triton" if backend == "triton" else "cpu")[0]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def same_filters(logits, scale, top_p, top_k):
    """`filters` that treat all rows of these logits alike."""
    row = torch.tensor(filter_row(scale, top_p, top_k), dtype=torch.float64, device=logits.device)
    return row.expand(len(logits), 3)


def backend_of(name):
    return backends.resolve(name, device_of(name))


def random_prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(490, (length,), generator=generator).tolist() for length in lengths]


def sampler_cases(prefix=""):
    cases = json.loads((CHECKPOINTS / "cases.json").read_text())
    return [pytest.param(case, id=case["id"]) for case in cases if case["function"].startswith(prefix)]


class Scripted:
    """A model whose logits at position p are `table[p]`, whatever the tokens. It keeps the ids of each call."""

    def __init__(self, table):
        self.table, self.device, self.calls = table, table.device, []

    def __call__(self, ids):
        self.calls.append(ids.clone())
        return self.table[: ids.shape[1]].expand(len(ids), -1, -1)


def peaked(tokens, heights, vocab=8):
    """Logits [len(tokens), vocab] that are 0 but for one height in each row."""
    logits = torch.zeros(len(tokens), vocab)
    logits[range(len(tokens)), tokens] = torch.tensor(heights, dtype=torch.float32)
    return logits
