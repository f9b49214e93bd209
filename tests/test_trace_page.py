"""The trace page, in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from support import CHECKPOINTS

from dlmfast import bundled
from dlmfast.cli import main

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium")

# Drags the slider through all its values, as a user would, and notes what each panel shows.
DRIVER = """<script>
const frames = [];
const pixels = canvas => new Uint32Array(canvas.getContext("2d").getImageData(0, 0, 300, 40).data.buffer);
for (let value = 0; value <= +slider.max; value++) {
  slider.value = value;
  slider.dispatchEvent(new Event("input"));
  frames.push([...document.querySelectorAll("section")].map(section => ({
    text: section.querySelector(".text").textContent,
    status: section.querySelector(".status").textContent,
    fresh: section.querySelectorAll(".new").length,
    zoned: section.querySelectorAll(".zone").length,
    colours: new Set(pixels(section.querySelector("canvas"))).size,
  })));
}
const prompt = document.getElementById("prompt").textContent;
document.body.textContent = JSON.stringify({ frames, prompt, title: document.title, images: document.images.length });
</script></body>"""


def browse(tmp_path, *arguments):
    page = tmp_path / "trace.html"
    assert main(["generate", *map(str, arguments), "--trace", str(page)]) == 0
    source = page.read_text("utf-8")
    assert not re.search(r"https?://|<link|<img| src=", source.split('<script id="data"')[0])
    page.write_text(source.replace("</body>", DRIVER), "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.JSONDecoder().raw_decode(html.unescape(dom.split("<body>")[1]))[0]


def test_the_slider_replays_policies_side_by_side(tmp_path, capsys):
    frames = browse(tmp_path, bundled.EXAMPLE, "--policy", "topk:k=2", "--policy", "dico")["frames"]
    topk, dico = zip(*frames, strict=True)
    assert [frame["text"].count("░") for frame in topk] == list(range(20, -1, -2))
    assert [frame["text"].rstrip("¶") for frame in frames[-1]] == capsys.readouterr().out.split("\n\n")[:2]
    assert {frame["fresh"] for frame in topk[1:]} == {2} and not any(frame["zoned"] for frame in topk)
    assert re.fullmatch(r"divide: \d seeded", dico[1]["status"]) and dico[1]["zoned"]
    assert any(frame["status"].startswith("conquer") for frame in dico) and dico[1]["colours"] > 4


def test_text_stays_text(tmp_path):
    hostile = "</script><img src=x onerror=\"document.title='owned'\"><!-- __DATA__ &amp;"
    seen = browse(tmp_path, "--model", CHECKPOINTS / "dream-tiny", "--infill", f"{hostile} [MASK]")
    assert (seen["title"], seen["images"], seen["prompt"]) == ("dlmfast trace", 0, f"{hostile} [MASK]")
    assert seen["frames"][0][0]["text"] == f"{hostile}░"
