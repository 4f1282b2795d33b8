"""The reports, drawn by headless Chromium at a desk's width and a phone's.

With GUARDBIT_SCREENSHOTS set to a folder, a picture of each is saved there.
"""

import base64
import json
import os
import random
import shutil
import subprocess
from xml.etree import ElementTree

import guardbit as gb
import numpy as np
import pandas
import pytest
import torch_nets
from own_models import Mlp, classify, points, seeded

HOSTILE = "<img src=x onerror=alert(1)><!--<script>&amp;"
LLAMA = {
    "model_type": "llama",
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}

SURVEY = """({
  headline: document.querySelector("h1").textContent,
  text: document.querySelector("main").innerText,
  figures: [...document.querySelectorAll("svg")].map((s) => s.getAttribute("aria-label")),
  undrawn: document.querySelectorAll("figure:not(:has(svg))").length,
  drawing: [...document.querySelectorAll("svg")].map((s) => s.outerHTML).join(""),
  injected: document.querySelectorAll("img, b").length + document.scripts.length - 2,
  overflow: document.documentElement.scrollWidth - innerWidth,
  clipped: [...document.querySelectorAll("svg text")].filter((text) => {
    const own = text.getBoundingClientRect(), all = text.closest("svg").getBoundingClientRect();
    return own.width > 0 && (own.left < all.left - 1 || own.right > all.right + 1);
  }).map((text) => text.textContent),
})"""

# Every choice of every menu, and every folded part.
EXPLORE = """
for (const folded of document.querySelectorAll("details")) folded.open = true;
for (const menu of document.querySelectorAll("select")) {
  for (let i = menu.length - 1; i >= 0; --i) {
    menu.selectedIndex = i;
    menu.dispatchEvent(new Event("change"));
  }
}"""


class Browser:
    """Chromium, driven over a pair of pipes. It can resolve no host."""

    def __init__(self, profile):
        program = shutil.which("chromium")
        assert program, "chromium is missing: ./run test --all installs it on Debian"
        flags = "--headless --no-sandbox --disable-gpu --remote-debugging-pipe --hide-scrollbars"
        flags += " --disable-background-networking --disable-component-update --no-first-run"
        self.process = subprocess.Popen(
            # It reads commands from descriptor 3, and answers on 4.
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *flags.split()]
            + [f"--user-data-dir={profile}", "--host-resolver-rules=MAP * ~NOTFOUND"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.session, self.sent, self.unread, self.events = {}, 0, b"", []
        page = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **page)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.unread:
            more = self.process.stdout.read1()
            assert more, "chromium has ended"
            self.unread += more
        text, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(text))
        return self.events[-1]

    def call(self, method, **params):
        self.sent += 1
        message = {"id": self.sent, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while (answer := self.receive()).get("id") != self.sent:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, code):
        answer = self.call(
            "Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def resize(self, width):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.evaluate(
            "(async () => { for (const _ of 'abc') await new Promise(requestAnimationFrame); })()"
        )

    def open(self, file, width):
        self.resize(width)
        self.events = []
        self.call("Page.navigate", url=file.as_uri())
        while not self.heard("Page.loadEventFired"):
            self.receive()

    def picture(self):
        return base64.b64decode(
            self.call("Page.captureScreenshot", captureBeyondViewport=True)["data"]
        )

    def close(self):
        self.process.stdin.close()  # Which is how it is told to end.
        self.process.wait(60)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """A model and data whose names are markup."""
    folder = tmp_path_factory.mktemp("inputs")
    model, data = folder / f"{HOSTILE}.json", folder / f"{HOSTILE}.txt"
    model.write_text(json.dumps(LLAMA))
    data.write_text(" ".join(random.Random(0).choices("one two three four five".split(), k=400)))
    return ["--model", model, "--data", data, "--seq-len", 24, "--batch", 4, "--threads", 1]


RANGES = ["Activations in fp16", "Activation gradients in fp16"]
MAPS = ["Forward pass", "Backward pass"]
# A command, its exit status, words of its headline, and some figures that it must have.
CASES = {
    "train": ("train --steps 30", 0, "Training loss fell", ["Loss", "Gradient norm"]),
    "train-one-step": ("train --steps 1 --observe 1", 0, "in 1 step under", ["Loss"]),
    "train-observed": (
        "train --steps 30 --observe 5 --precision fp16-mixed,weights=fp16,[!<b>]*:logits=fp32",
        0,
        "[!<b>]",
        ["Loss scale", "Lost to rounding", "Updates erased", *RANGES],
    ),
    "train-diverged": ("train --steps 9 --precision fp16-mixed,scale=1e9", 3, "diverged", ["Loss"]),
    "compare": (
        "compare --steps 20 --lr 1e-4 --observe 10 --precision fp32 bf16-true fp16-mixed"
        " fp16-mixed,scale=1e9 bf16-true,update=stochastic,moments=bf16/stochastic",
        0,
        "diverged with 3 of 3 seeds",
        ["Difference from fp32", "Training loss", "Gap in training loss", "Loss scale"],
    ),
    "compare-sweep": (
        "compare --steps 10 --seeds 1 --lr 1e-4,1e-2,1,1e6 --no-weights --observe 10"
        " --precision fp32 fp16-mixed mxfp4",
        0,
        "The rate with the lowest training loss is",
        [
            "Loss against rate",
            "Loss against bits per operand",
            "Difference from fp32",
            "Training loss",
        ],
    ),
    "compare-one-seed": (
        "compare --steps 2 --seeds 1 --precision fp16-mixed,scale=1e9 fp32",
        0,
        "diverged",
        ["Training loss"],
    ),
    "bench": ("bench --gemm 9x9x9 --precision fp64 fp32 int8 --seconds 0.003", 0, "", []),
    "diagnose-healthy": ("diagnose --precision fp16-mixed", 0, "", MAPS + RANGES),
    "diagnose-exact": ("diagnose --precision fp64", 0, "", MAPS),
    "diagnose-local": ("diagnose --precision fp16-mixed,*.2.mlp:matmul=e2m1", 0, "2.mlp", MAPS),
    "diagnose-spread": (
        "diagnose --precision fp8 --tolerance 0.02",
        0,
        "spread",
        ["Error by role"],
    ),
    "diagnose-updates": (
        "diagnose --precision bf16-true --lr 1e-6",
        0,
        "erases",
        ["Weight updates"],
    ),
    "diagnose-overflow": ("diagnose --precision fp16-mixed,scale=1e9", 0, "", ["Relative error"]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_report_draws_itself_offline_at_any_width(guardbit, browser, flags, tmp_path, name):
    command, status, headline, figures = CASES[name]
    done = guardbit.run(*command.split(), *flags, "--out", tmp_path / "out")
    assert done.returncode == status, done.stderr
    check_report(browser, tmp_path, name, headline, figures)


@pytest.mark.parametrize(
    ("name", "loss", "flags", "headline"),
    [
        ("train", lambda net, batch: classify(net, batch) - 50, {"observe": 2}, "Training loss"),
        (
            "compare",
            lambda net, batch: classify(net, batch) - 50,
            {"precision": ["fp32", "fp8"]},
            "",
        ),
        (
            "diagnose",
            lambda net, batch: net(batch[0]),
            {"precision": "fp32,matmul=e2m1"},
            "The output is off",
        ),
    ],
)
def test_so_does_that_of_a_users_own_model(browser, tmp_path, name, loss, flags, headline):
    model = seeded(type(HOSTILE, (Mlp,), {}))
    getattr(gb, name)(model=model, loss=loss, data=points(9), out=tmp_path / "out", **flags)
    check_report(browser, tmp_path, f"own-{name}", headline, [])


@pytest.mark.parametrize("fault, headline", [("forward", "overflows"), ("underflow", "is off")])
def test_so_does_that_of_a_pytorch_model_with_no_folder_named(browser, tmp_path, fault, headline):
    net, data = torch_nets.make("vit")
    torch_nets.plant(net, data[0], fault, 2)
    net.__class__ = type(HOSTILE, (type(net),), {})
    flags = {"loss": torch_nets.loss, "precision": "fp16-mixed", "out": tmp_path / "out"}
    gb.diagnose(model=net, data=data, **flags)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "torch_nets.py:" in page and "peers/" not in page and "def cure(model)" in page
    check_report(browser, tmp_path, f"pytorch-{fault}", headline, [])


def check_report(browser, tmp_path, name, headline, figures):
    # Alone, as it would be in an email.
    report = (tmp_path / "out" / "report.html").rename(tmp_path / "report.html")

    browser.open(report, 1200)
    for width in (1200, 360):
        browser.resize(width)
        if folder := os.environ.get("GUARDBIT_SCREENSHOTS"):
            with open(f"{folder}/{name}-{width}.png", "wb") as file:
                file.write(browser.picture())
        if width == 360:
            browser.evaluate(EXPLORE)
        page = browser.evaluate(SURVEY)
        assert headline in page["headline"]
        assert set(figures) <= set(page["figures"])
        assert HOSTILE in page["text"]
        assert (page["injected"], page["undrawn"], page["overflow"]) == (0, 0, 0)
        assert page["clipped"] == []
        for slip in ("NaN", "Infinity", "undefined", "null", "[object"):
            assert slip not in page["drawing"]
        for slip in ("undefined", "null", "[object"):
            assert slip not in page["text"]

    assert browser.heard("Runtime.exceptionThrown") + browser.heard("Log.entryAdded") == []
    requests = [event["request"]["url"] for event in browser.heard("Network.requestWillBeSent")]
    assert requests == [report.as_uri()]


def test_a_diagnosis_leads_with_the_figure_that_shows_its_finding(
    guardbit, browser, flags, tmp_path
):
    guardbit.run(
        "train", *flags, "--steps", 30, "--precision", "fp16-true", "--out", tmp_path / "run"
    )
    for given, figure in [
        (["--from", tmp_path / "run"], "Loss"),
        ([*flags, "--precision", "bf16-true", "--lr", 1e-6], "Weight updates"),
        ([*flags, "--precision", "fp16-mixed,*.2.mlp:matmul=e2m1"], "Forward pass"),
    ]:
        guardbit("diagnose", *given, "--out", tmp_path / "d", "--overwrite")
        browser.open(tmp_path / "d" / "report.html", 1200)
        assert browser.evaluate(SURVEY)["figures"][0] == figure
    assert browser.heard("Runtime.exceptionThrown") == []


def test_a_lesson_s_picture_hides_no_curve_and_is_saved_whole(guardbit, browser, tmp_path):
    guardbit("lesson", "trainable-half", "--steps", 10, "--out", tmp_path / "out")
    browser.open(tmp_path / "out/report.html", 1200)
    page = browser.evaluate(SURVEY)
    assert (page["undrawn"], page["overflow"], page["clipped"]) == (0, 0, [])
    # The last two runs have the same loss.
    *_, lower, upper = browser.evaluate(
        "[...document.querySelectorAll('[fill=none]')].map((p) => +p.getAttribute('stroke-width'))"
    )
    assert lower >= upper + 2

    browser.call("Page.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path))
    browser.evaluate("document.querySelector('figure button').click()")
    while not any(p["state"] == "completed" for p in browser.heard("Page.downloadProgress")):
        browser.receive()
    [file] = tmp_path.glob("*.svg")
    words = set(ElementTree.parse(file).getroot().itertext())
    assert {"step", "held-out loss", "its divisor in fp32", page["figures"][0]} <= words


def test_a_lesson_s_table_keeps_its_header_in_a_narrow_frame(guardbit, browser, tmp_path):
    guardbit("lesson", "ring-reduce", "--out", tmp_path)
    for width in (700, 375):
        browser.open(tmp_path / "report.html", width)
        page = browser.evaluate(SURVEY)
        assert "ranks\tbf16 ring" in page["text"] and page["overflow"] == 0


def test_a_curve_and_a_table_show_the_run_s_own_numbers(guardbit, browser, flags, tmp_path):
    result = guardbit(
        "compare", *flags, "--steps", 8, "--precision", "fp32,bf16", "--out", tmp_path
    )
    browser.open(tmp_path / "report.html", 1200)
    cells = browser.evaluate(
        "[...document.querySelector('tbody').rows].map((r) => r.cells[1].innerText)"
    )
    assert cells == [f"{row['loss']:.4f}" for row in result["recipes"]]

    run = tmp_path / browser.evaluate("document.querySelector('a').getAttribute('href')")
    browser.open(run, 1200)
    path = browser.evaluate("document.querySelector('svg path').getAttribute('d')")
    heights = [float(point.split(",")[1]) for point in path[1:].split("L")]
    ticks = browser.evaluate("""
        [...document.querySelector("svg").querySelectorAll("[text-anchor=end]")]
        .map((tick) => [Number(tick.textContent), Number(tick.getAttribute("y"))])""")
    (low, bottom), (high, top) = ticks[0], ticks[-1]
    lines = (run.parent / "metrics.jsonl").read_text().splitlines()
    for line, height in zip(lines, heights, strict=True):
        wanted = bottom + (json.loads(line)["loss"] - low) / (high - low) * (top - bottom)
        assert height == pytest.approx(wanted, abs=0.051)  # Points are rounded to 0.1 pixels.


def test_a_sweep_of_a_users_own_model_is_drawn_as_pandas_reads_it(browser, tmp_path):
    recipes, rates = ["fp32", "bf16-true,update=kahan"], np.array([1e-4, 1e-3, 1e-1])
    gb.compare(
        model=seeded(Mlp),
        loss=lambda net, batch: classify(net, batch) - 50,
        data=points(9),
        precision=recipes,
        lr=rates,
        seeds=2,
        no_weights=True,
        out=tmp_path,
    )
    runs = pandas.read_csv(tmp_path / "runs.csv")
    assert list(runs.recipe) == recipes * 6 and (runs.loss < 0).all()
    assert list(runs.bits) == [32, 16] * 6
    means = runs.groupby(["recipe", "lr"], sort=False).loss.mean().unstack().loc[recipes]

    browser.open(tmp_path / "report.html", 1200)
    for title, axis, places, losses in [
        ("Loss against rate", "learning rate", [*rates, *rates], means.to_numpy().ravel()),
        ("Loss against bits per operand", "bits per operand", [32, 16], means.min(axis=1)),
    ]:
        dots, ticks, text = browser.evaluate(f"""(() => {{
            const figure = document.querySelector('svg[aria-label="{title}"]');
            const all = (name, read) => [...figure.querySelectorAll(name)].map(read);
            return [all("circle", (dot) => [dot.cx.baseVal.value, dot.cy.baseVal.value]),
              all("[text-anchor=end]", (t) => [t.textContent, Number(t.getAttribute("y"))]),
              figure.textContent];
        }})()""")
        assert axis in text and "training loss" in text
        x, y = np.transpose(dots)
        assert np.corrcoef(x, np.log(places))[0, 1] == pytest.approx(1)
        values = [float(tick.replace("\N{MINUS SIGN}", "-")) for tick, _ in ticks]
        height = np.poly1d(np.polyfit(values, [at for _, at in ticks], 1))
        assert y == pytest.approx(height(losses), abs=0.01)
