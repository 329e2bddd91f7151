"""The report in Chromium. No test may leave a console error or a request behind."""

import math
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from reports import ids, line, report, write_run

import baton

BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-first-run",
]
MARKUP = (
    '</script><script>console.error("ran")</script><!--<script> <b>bold</b> &amp; $data\n'
    '<img src="missing.png" onerror="console.error(1)"> \u2028 é 🙂  two spaces'
)


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if not program:
        pytest.skip("needs Chromium or Chrome on PATH, or in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def visit(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    problems, requests, opened = [], set(), set()
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("request", lambda request: requests.add(request.url))

    def open_report(*folders):
        opened.add(address := report(*folders).as_uri())
        page.goto(address)
        return page

    yield open_report
    page.close()
    assert (problems, requests) == ([], opened)


async def asker(chat):
    for answer in ("first result", "last result"):
        await chat.generate(max_tokens=4)
        chat.add({"role": "tool", "name": "lookup", "content": answer})


@pytest.fixture(scope="module")
def trained(run, base):
    """Resumed once, and then stripped of its weights, as a copy for a laptop would be."""
    settings = {"data.val": base["data.train"][:2], "algorithm.kl_coef": 0.1}
    first = run(settings)
    result = run(settings | {"output_dir": first.path, "train.steps": 6})
    for name in ("model", "checkpoints"):
        shutil.rmtree(result.path / name)
    return result


def click(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def chart(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))


def texts(page, selector=".detail .response .text"):
    return page.locator(selector).all_text_contents()


def test_click_on_a_chart_leads_to_that_steps_best_and_worst(visit, trained):
    page = visit(trained.path)
    expect(page.locator(".warning")).to_contain_text("rollout.max_response_tokens")
    titles = ["Validation", "Response length", "Entropy", "KL", "Clip share", "Lag"]
    for title in [*titles, "Log-probability gap", "Where the time went", "Reward"]:
        chart(page, title).scroll_into_view_if_needed()
        expect(chart(page, title).locator("canvas")).to_be_visible()
    plot, legend = chart(page, "Reward").locator(".u-over"), chart(page, "Reward").locator("b")
    plot.hover()  # the middle is step 3
    expect(legend).to_have_text(f"{trained.metrics[3]['reward/mean']:.3g}")
    plot.click()
    expect(page.locator(".stepper output")).to_have_text("Step 3")
    expect(page.locator(".extent")).to_have_text("This page holds all 48 responses.")
    group = trained.rollouts(3)[4:]
    page.locator(".groups a").last.click()
    expect(page.locator(".prompt .turns")).to_have_text(group[0]["prompt"])
    ends = [end(group, key=lambda each: each["reward"]) for end in (max, min)]
    assert [text.removesuffix("</s>") for text in texts(page)] == [e["response"] for e in ends]
    tokens = page.locator(".detail .response").first.locator(".token").all()
    logprob = sum(float(token.get_attribute("data-logprob")) for token in tokens)
    assert logprob == pytest.approx(sum(ends[0]["logprobs"]), abs=0.01)
    click(page, "Early and late")
    expect(page.get_by_label("Late", exact=True).locator("option")).to_have_count(2)
    page.go_back()
    page.go_back()
    expect(plot).to_be_visible()


def test_zoom_smoothing_and_all_metrics(visit, trained):
    page = visit(trained.path)
    box = chart(page, "Reward").locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 20, steps=3)
    page.mouse.up()
    other = chart(page, "Response length")
    other.locator(".u-over").hover(position={"x": 2, "y": 20})
    expect(other.locator(".at")).to_have_text("step 2")
    click(page, "Show all steps")
    other.locator(".u-over").hover(position={"x": 2, "y": 20})
    expect(other.locator(".at")).to_have_text("step 0")
    before = other.locator("canvas").screenshot()
    page.get_by_label("Smoothing").fill("8")
    assert other.locator("canvas").screenshot() != before
    page.get_by_text("All metrics").click()
    page.get_by_label("Find a metric").fill("OPTIM/lr")
    expect(page.locator(".all h3")).to_have_text(["optim/lr"])


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_markup_appears_as_typed(visit, tmp_path, has_tokenizer):
    failed = line(0, 1, MARKUP, MARKUP, reward=None, reward_error=MARKUP + "\ud800")
    lines = [line(0, 0, MARKUP, MARKUP, reward_extras={MARKUP: 1}), failed]
    metrics = [{"step": 1, f"reward/{MARKUP[:50]}/mean": 1}]
    folder = write_run(tmp_path / "<i>run", [lines], metrics, {"model": {"path": MARKUP}})
    if not has_tokenizer:
        (folder / "tokenizer.json").unlink()
    page = visit(folder)
    assert (page.title(), texts(page, "h1")) == ("<i>run · baton", ["<i>run"])
    expect(page.locator(".legend")).to_contain_text(MARKUP[:50])
    click(page, "Config", "link")
    expect(page.locator("td").last).to_be_visible()
    assert texts(page, "td") == ["model.path", MARKUP]
    click(page, "Rollouts", "link")
    expect(page.locator(".alarm")).to_contain_text(MARKUP)
    assert texts(page, ".detail .turns") == [MARKUP] * 3
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_search_and_filter_span_all_steps(visit, tmp_path):
    steps = [[line(row, n, f"row {row} (n={n})") for row in range(3) for n in range(2)]] * 2
    steps.append([line(7, 0, "a NEEDLE (n=1) needle"), line(7, 1, stop_reason="length")])
    page = visit(write_run(tmp_path, steps))
    click(page, "Rollouts", "link")
    click(page, "Earlier step")
    expect(page.locator(".stepper output")).to_have_text("Step 2")
    search, found = page.get_by_label("Search all steps"), page.locator(".groups h3")
    search.fill("(n=1)")
    expect(found).to_have_text("7 responses in 7 groups")
    search.fill("needle")
    expect(found).to_have_text("1 response in 1 group")
    assert page.evaluate("[...CSS.highlights.get('match')].map(String)") == ["NEEDLE", "needle"]
    page.get_by_label("Filter").select_option("Cut off")
    expect(page.get_by_text("No training response in this page matches.")).to_be_visible()
    search.fill("")
    expect(page.locator(".detail .badge")).to_have_text("cut off")


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_tool_turns_are_set_apart(visit, run, has_tokenizer):
    settings = {"rollout.agent": asker, "rollout.max_response_tokens": 80, "train.steps": 1}
    folder = run(settings).path
    for path in [] if has_tokenizer else list(folder.rglob("tokenizer.json")):
        path.unlink()
    page = visit(folder)
    click(page, "Rollouts", "link")
    best = page.locator(".detail .response").first
    last = "tool lookup · not seen by the model" if has_tokenizer else "tool lookup"
    expect(best.locator(".role")).to_have_text(["assistant", "tool lookup", "assistant", last])
    expect(best.locator(".given")).to_contain_text(["first result", "last result"])
    assert best.locator(".given .token").count() == 0
    assert (best.locator(".token").count() > 0) == has_tokenizer


def test_runs_sft_and_evaluations_are_overlaid(visit, trained, run, base, tmp_path):
    other = run({"optim.lr": 0.02}).path
    rows = base["data.train"][:2]
    model = {"model.path": base["model.path"], "output_dir": tmp_path}
    tuned = baton.sft(model | {"data.train": rows, "train.steps": 2}).output_dir
    keys = {key: base[key] for key in ("reward.function", "reward.workers")}
    keys |= {"data.val": rows, "eval.samples": 2, "rollout.max_response_tokens": 4}
    measured = baton.evaluate(model | keys).output_dir

    page = visit(other, trained.path)
    expect(chart(page, "Reward").locator(".legend button")).to_have_count(2)
    differences = page.locator("section", has_text="Where the configs differ")
    keys = differences.locator("td:first-child").all_text_contents()
    assert sorted(keys) == ["algorithm.kl_coef", "data.val", "optim.lr", "train.steps"]
    page.get_by_label("Response length", exact=True).select_option("validation")
    expect(chart(page, "Response length").locator(".legend b")).to_have_text(["8"])

    page = visit(tuned)
    expect(chart(page, "Loss").locator("canvas")).to_be_visible()
    click(page, "Rollouts", "link")
    expect(page.get_by_text("baton sft samples no responses.")).to_be_visible()

    page = visit(measured, trained.path, tuned)
    expect(page.locator("tr", has_text="val/reward/mean")).to_contain_text(" to ")
    click(page, "Rollouts", "link")
    expect(page.locator(".detail .text .token").first).to_be_attached()
    click(page, "Early and late")
    expect(page.locator(".visit option:checked")).to_contain_text([measured.name, "Step 6"])
    page.get_by_label("Run", exact=True).select_option(trained.path.name)
    expect(page.locator(".stepper output")).to_have_text("Step 0")


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (800, "light")])
def test_odd_values_fit_a_narrow_window(visit, tmp_path, width, scheme):
    wide = "w" * 300
    values = [0.0, math.nan, 1e30, -1e-30]
    metrics = [
        {"step": step, "reward/mean": value, "policy/entropy": None, f"reward/{wide}/mean": 1e17}
        for step, value in enumerate(values, 1)
    ]
    odd = line(0, 1, "", wide, reward=None, advantage=None)
    steps = [[line(0, 0, wide, wide, advantage=[0.5] * len(ids(wide))), odd]] * 2
    page = visit(write_run(tmp_path / wide[:99], steps, metrics, {wide: wide}))
    page.set_viewport_size({"width": width, "height": 2000})
    page.emulate_media(color_scheme=scheme)
    expect(chart(page, "Reward")).to_contain_text("not finite in 1 step, from step 2")
    expect(page.locator("canvas")).to_have_count(3)
    for view in ("Overview", "Rollouts", "Config"):
        click(page, view, "link")
        expect(page.locator("[aria-current=page]")).to_have_text(view)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
