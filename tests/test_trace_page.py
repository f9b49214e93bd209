"""The trace page, in headless Chromium."""

import re

from support import CHECKPOINTS, browse, needs_browser

from dlmfast import bundled
from dlmfast.cli import main

pytestmark = needs_browser

# Drags the slider through all its values, as a user would, and notes what each panel shows.
DRIVER = """
const frames = [];
const pixels = canvas => new Uint32Array(canvas.getContext("2d").getImageData(LEFT, TOP, 300, 40).data.buffer);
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
// Then it points at the last position, in the first pass.
const { canvas, run } = panels[0], box = canvas.getBoundingClientRect();
const across = (box.width - LEFT - RIGHT) / run.pieces.length;
const pointer = { clientX: box.left + LEFT + across * (run.pieces.length - 0.5), clientY: box.top + TOP + 2 };
canvas.dispatchEvent(new MouseEvent("mousemove", pointer));
const shown = tip.getBoundingClientRect();
const away = Math.min(Math.abs(shown.left - pointer.clientX), Math.abs(shown.right - pointer.clientX));
const pointed = { text: tip.textContent, away, inside: shown.right <= innerWidth };
const prompt = document.getElementById("prompt").textContent;
const images = document.images.length;
document.body.textContent = JSON.stringify({ frames, pointed, prompt, title: document.title, images });
"""


def trace(tmp_path, *arguments):
    page = tmp_path / "trace.html"
    assert main(["generate", *map(str, arguments), "--trace", str(page)]) == 0
    source = page.read_text("utf-8")
    assert not re.search(r"https?://|<link|<img| src=", source.split('<script id="data"')[0])
    return browse(page, DRIVER)


def test_the_slider_replays_policies_side_by_side(tmp_path, capsys):
    seen = trace(tmp_path, bundled.EXAMPLE, "--policy", "topk:k=2", "--policy", "dico")
    frames, pointed = seen["frames"], seen["pointed"]
    assert re.fullmatch(r'"¶"\nposition 19, committed in pass \d+\nconfidence in pass 1: [\d.]+', pointed["text"])
    assert pointed["away"] < 20 and pointed["inside"]
    topk, dico = zip(*frames, strict=True)
    assert [frame["text"].count("░") for frame in topk] == list(range(20, -1, -2))
    assert [frame["text"].rstrip("¶") for frame in frames[-1]] == capsys.readouterr().out.split("\n\n")[:2]
    assert {frame["fresh"] for frame in topk[1:]} == {2} and not any(frame["zoned"] for frame in topk)
    assert re.fullmatch(r"divide: \d seeded", dico[1]["status"]) and dico[1]["zoned"]
    assert any(frame["status"].startswith("conquer") for frame in dico) and dico[1]["colours"] > 4


def test_text_stays_text(tmp_path):
    hostile = "</script><img src=x onerror=\"document.title='owned'\"><!-- __DATA__ &amp;"
    seen = trace(tmp_path, "--model", CHECKPOINTS / "dream-tiny", "--infill", f"{hostile} [MASK]")
    assert (seen["title"], seen["images"], seen["prompt"]) == ("dlmfast trace", 0, f"{hostile} [MASK]")
    assert seen["frames"][0][0]["text"] == f"{hostile}░"
