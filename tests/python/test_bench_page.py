"""The page of `opkiln bench --html`, read as a browser would parse it."""

import json
import math
import re
import resource
import signal
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from opkiln import _core

COMMAND = Path(_core.__file__).parent / "bin" / "opkiln"
SMALL = ["rms_norm", "rows=4", "n=256"]


def bench(words, page, **options):
    finished = subprocess.run(
        [COMMAND, "bench", *words, "--device", "cpu", "--json", "--html", page],
        capture_output=True,
        timeout=120,
        **options,
    )
    return finished.returncode, json.loads(finished.stdout)


class Page(HTMLParser):
    """`elements` has each element's attributes, with its `tag` and the `text` up to the next."""

    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, "text": "", **dict(attrs)})

    def handle_data(self, data):
        if self.elements:
            self.elements[-1]["text"] += data

    def having(self, attribute, value):
        return [element for element in self.elements if element.get(attribute) == value]

    def place_of_point(self, row):
        (point,) = self.having("id", f"point-{row}")
        return map(float, re.findall(r"[\d.]+", point["transform"]))

    def share_of_memory_roof(self, row):
        """As a reader would measure it, against the grid."""
        x, y = self.place_of_point(row)
        x1, y1, x2, y2 = (
            float(self.having("class", "roof")[0][end]) for end in ("x1", "y1", "x2", "y2")
        )
        levels = [
            float(line["y1"]) for line in self.having("class", "grid") if line["y1"] == line["y2"]
        ]
        return 10 ** ((y1 + (y2 - y1) * (x - x1) / (x2 - x1) - y) / (levels[0] - levels[1]))


@pytest.mark.parametrize(
    "words", [[*SMALL, "--all-kernels"], ["embedding", "vocabulary=64"]], ids=["arithmetic", "copy"]
)
def test_each_timing_has_a_row_and_a_point_at_its_share_of_the_roof(words, tmp_path):
    status, report = bench(words, tmp_path / "page.html")
    assert status == 0
    page = Page(tmp_path / "page.html")
    assert len(page.having("tag", "tr")) == 1 + len(report["timings"]) > 1
    sort_keys = {float(cell["data-value"]) for cell in page.elements if "data-value" in cell}
    for row, timing in enumerate(report["timings"], 1):
        assert timing["microseconds"] in sort_keys
        share = timing["gigabytes_per_second"] / report["peak_gigabytes_per_second"]
        assert math.isclose(page.share_of_memory_roof(row), share, rel_tol=0.03)
    # Nothing is fetched, and every link stays on the page.
    assert not any("src" in element for element in page.elements)
    ids = {"#" + element["id"] for element in page.elements if "id" in element}
    assert {element["href"] for element in page.elements if "href" in element} <= ids
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]


def test_a_call_with_no_elements_has_a_row_but_no_point(tmp_path):
    assert bench(["rms_norm", "rows=0"], tmp_path / "page.html")[0] == 0
    page = Page(tmp_path / "page.html")
    assert page.having("id", "row-1")
    assert not page.having("id", "point-1")


@pytest.mark.parametrize(
    ("path", "cause"), [("absent/page.html", "No such file"), (".", "it names a folder")]
)
def test_an_unwritable_path_is_refused_before_timing(path, cause, tmp_path):
    status, report = bench([], path, cwd=tmp_path)
    assert status == 2
    assert f"cannot write the page {path}: {cause}" in report["error"]


def test_a_failed_write_keeps_the_old_page_and_prints_the_timings(tmp_path):
    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    page = tmp_path / "page.html"
    page.write_text("old")
    status, report = bench(SMALL, page, preexec_fn=fill_disk)
    assert status == 1
    assert "cannot write the page" in report["error"]
    assert report["timings"]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def write_call(path):
    arguments = {"x": {"dtype": "float32", "shape": [4, 64]}}
    path.write_text(json.dumps({"version": 1, "op": "rms_norm", "arguments": arguments}))


def test_a_file_name_stays_text(tmp_path):
    name = "<img src=x>&amp; \"'.jsonl"
    write_call(tmp_path / name)
    assert bench([name], "page.html", cwd=tmp_path)[0] == 0
    page = Page(tmp_path / "page.html")
    assert not page.having("tag", "img")
    assert page.having("tag", "h1")[0]["text"].strip() == f"opkiln bench {name}"
    assert f"{name}:1" in [cell["text"] for cell in page.having("tag", "td")]


def test_the_page_never_replaces_its_input(tmp_path):
    calls = tmp_path / "calls.jsonl"
    write_call(calls)
    status, report = bench([calls], "./calls.jsonl", cwd=tmp_path)
    assert status == 2
    assert "--html would replace" in report["error"]
    assert json.loads(calls.read_text())["op"] == "rms_norm"
