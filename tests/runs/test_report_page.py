"""The report in Chromium. No test may leave a console error or a request behind."""

import math
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import scripted
import vision
from playwright.sync_api import expect, sync_playwright
from reports import command, ids, line, report, write_lines, write_run

import baton
from baton.tracking.files import plain, rollout_line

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
    page.set_default_timeout(15_000)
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


def test_share_is_named_and_no_extreme_passes_for_progress(visit, tmp_path):
    def kept(reason, *place):
        return {"id": "", "group": "", "kept_as": reason} | line(*place)

    steps = [[kept("worst", 0), kept("sample", 1)], [kept("best", 0, 1), kept("sample", 2)]]
    metrics = [{"step": step, "reward/mean": 0.5, "response/count": 50} for step in (1, 2)]
    page = visit(write_run(tmp_path, steps, metrics))
    expect(chart(page, "Reward")).to_be_visible()
    expect(page.get_by_role("heading", name="Early and late")).to_have_count(0)
    click(page, "Rollouts", "link")
    expect(page.locator(".extent")).to_contain_text("but for those marked best or worst")
    expect(page.locator(".extent")).to_contain_text("only a share: 2 of the 50 responses of step 2")
    expect(page.locator(".groups h3")).to_have_text("2 kept groups")
    expect(page.locator(".groups .extreme")).to_have_text("best")
    expect(page.locator(".detail .prompt")).to_contain_text("kept for the best mean reward")


def test_click_on_a_chart_leads_to_that_steps_best_and_worst(visit, trained):
    page = visit(trained.path)
    expect(page.locator(".warning")).to_contain_text("rollout.max_response_tokens")
    titles = ["Validation", "Response length", "Entropy", "KL", "Clip share", "Lag"]
    for title in [*titles, "Log-probability gap", "Where the time went", "Reward"]:
        chart(page, title).scroll_into_view_if_needed()
        expect(chart(page, title).locator("canvas")).to_be_visible()
    plot, legend = chart(page, "Reward").locator(".u-over"), chart(page, "Reward").locator("b")
    plot.hover()  # the middle is step 3
    expect(chart(page, "Reward").locator(".at")).to_have_text("step 3")
    assert float(legend.inner_text()) == pytest.approx(trained.metrics[3]["reward/mean"], abs=5e-4)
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
    for _ in ("view", "group", "step"):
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
    search(page, "(n=1)", "7 responses in 7 groups")
    search(page, "needle", "1 response in 1 group")
    assert marked(page) == ["NEEDLE", "needle"]
    page.get_by_label("Filter").select_option("Cut off")
    expect(page.get_by_text("No training response in this page matches.")).to_be_visible()
    search(page, "", "1 response in 1 group")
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
    last = "tool lookup · not seen by the model"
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


def open_rollouts(visit, *folders):
    page = visit(*folders)
    click(page, "Rollouts", "link")
    expect(page.locator(".detail .response").first).to_be_visible()
    return page


def search(page, query, found, enter=True):
    page.get_by_label("Search all steps").fill(query)
    if enter:  # which spares the wait for more typing
        page.keyboard.press("Enter")
    expect(page.locator(".groups h3")).to_have_text(found)


def marked(page):
    return page.evaluate("[...CSS.highlights.get('match')].map(String)")


def test_search_matches_words_and_only_whole_markers(visit, tmp_path):
    def said(sample, text, end=()):
        return line(0, sample, text, "Say it.", response_ids=[*ids(text), *end, *ids("<eot>")])

    lines = [
        said(0, "a Teot\nof cafe\N{COMBINING ACUTE ACCENT}"),
        said(1, "no", end=ids("é")[:1]),  # it ends inside a character
        said(2, "x" * 17_000),
        line(1, 0, prompt="A neotype."),
    ]
    for each in lines:
        size = len(each["response_ids"])
        each |= {"response_mask": [1] * size, "logprobs": [0.0] * size}
    page = open_rollouts(visit, write_run(tmp_path, [lines]))
    search(page, "eot", "2 responses in 2 groups, 1 by the prompt alone")
    assert marked(page) == ["eot"]
    search(page, "leaves out", "0 responses in 0 groups")
    search(page, "teot of café", "1 response in 1 group")
    search(page, "<eot>", "3 responses in 1 group")
    assert marked(page) == ["<eot>"] * 3


def answer(name, content="4"):
    return {"role": "tool", "name": name, "content": content}


async def same_words(chat):
    for message in (answer("add"), answer("multiply"), {"role": "user", "content": "4"}):
        await chat.generate()
        chat.add(message)
    await chat.generate()


async def many_at_once(chat):
    await chat.generate()
    chat.add(answer("add"), answer("multiply"), {"role": "assistant", "content": "So"})
    await chat.generate()
    chat.messages = [{"role": "user", "content": "4"}]
    await chat.generate()
    chat.add(answer("divide", "s"))
    await chat.generate()
    chat.add({"role": "assistant", "content": "Bye"})


async def by_call_id(chat):
    """As a client of the endpoint answers: without names, and in any order."""
    chat.tools = [{"type": "function", "function": {"name": n, "parameters": {}}} for n in "fg"]
    calls = (await chat.generate()).tool_calls
    chat.add(*({"role": "tool", "tool_call_id": c["id"], "content": "4"} for c in calls[::-1]))
    await chat.generate()


@pytest.fixture(scope="module")
def episodes(model_path):
    calls = "".join(f'<tool_call>{{"name":"{n}","arguments":{{}}}}</tool_call>' for n in "fg")
    firsts = {same_words: "1", many_at_once: "1", by_call_id: calls}

    def play(agent):
        script = scripted.Script(f"{firsts[agent]}</s>", "2</s>")
        [rollout] = scripted.play(model_path, script, {"rollout.agent": agent})
        return plain(rollout_line(rollout)) | {"group": f"0-{agent.__name__}"}

    with ThreadPoolExecutor(1) as aside:  # Playwright has this thread's event loop
        return list(aside.map(play, firsts))


@pytest.mark.parametrize("has_spans", [True, False])
def test_speakers_are_known_or_not_named(visit, episodes, tmp_path, has_spans):
    lacks = set() if has_spans else {"message_spans"}
    lines = [{key: each[key] for key in each.keys() - lacks} for each in episodes]
    page = open_rollouts(visit, write_run(tmp_path, [lines]))
    given, speakers = ".detail .given", page.locator(".detail .given .role")
    expect(speakers).to_have_text(["tool add", "tool multiply", "user"])
    page.locator(".groups a").nth(1).click()
    if has_spans:
        put_in = ["assistant · given to the model", "assistant · not seen by the model"]
        known = ["tool add", "tool multiply", put_in[0], "new sequence", "tool divide", put_in[1]]
        expect(speakers).to_have_text(known)
        assert texts(page, f"{given} .said")[:3] == ["4", "4", "So"]
    else:
        expect(speakers).to_have_text(["context", "new sequence", "context"])
    page.locator(".groups a").last.click()
    expect(speakers).to_have_text(["tool g", "tool f"])
    search(page, "user", "1 response in 1 group")  # in the new sequence, and in no grey frame


def rising(folder, steps, start, kept=None):
    """A reward that grows by 0.002 a step. `kept` are the steps that have responses."""
    metrics = [{"step": n, "reward/mean": start + n / 500} for n in range(1, steps + 1)]
    write_run(folder, [], metrics)
    for step in kept or range(1, steps + 1):
        write_lines(folder / f"rollouts/step_{step}.jsonl", [line(response=folder.name)])
    return folder


def of_plot(page, title, function, argument=None):
    """`function` gets the chart's uPlot."""
    expect(chart(page, title).locator("canvas")).to_be_visible()
    code = f"(area, argument) => ({function})(plotting.plots.get(area).plot, argument)"
    return chart(page, title).locator(".plot").evaluate(code, argument)


def click_point(page, title, step, value, beside=0):
    place = "(plot, [x, y]) => [plot.valToPos(x, 'x'), plot.valToPos(y, 'y')]"
    x, y = of_plot(page, title, place, [step, value])
    chart(page, title).locator(".u-over").click(position={"x": x + beside, "y": y})


def test_click_opens_the_run_the_kind_and_the_step_of_its_dot(visit, tmp_path):
    short, longer = rising(tmp_path / "short", 8, 1), rising(tmp_path / "longer", 14, 2)
    page = visit(short, longer, rising(tmp_path / "long", 410, 3, kept=[1, 410]))
    for step, value, name in [(12, 2.024, "longer"), (8, 1.016, "short"), (5, 2.01, "longer")]:
        click_point(page, "Reward", step, value)
        expect(page.locator(".stepper output")).to_have_text(f"Step {step}")
        assert texts(page) == [name]
        expect(page.locator(".absence")).to_be_hidden()
        page.go_back()
    click_point(page, "Reward", 8, 1.016, beside=3)  # nearer to another run's step, but on the dot
    expect(page.locator(".detail .response .text")).to_have_text("short")
    page.go_back()
    click_point(page, "Reward", 300, 3.6)
    expect(page.locator(".absence")).to_have_text(re.compile(r"step 300\. Step 410 is the nearest"))

    lengths = [{"step": 1, "response/length/mean": 9, "val/response/length/mean": 2}]
    folder = write_run(tmp_path / "both", [[line()]], [*lengths, {"step": 2}])
    write_lines(folder / "validation/step_1.jsonl", [line(response="held out")])
    click_point(visit(folder), "Response length", 1, 2)
    expect(page.locator(".detail .response .text")).to_have_text("held out")


def test_only_long_lines_are_smoothed_unasked_and_the_chart_says_so(visit, tmp_path):
    page = visit(rising(tmp_path / "short", 8, 1, [1]), rising(tmp_path / "long", 210, 2, [1]))
    at_step_8 = """(plot, isDot) => plot.data.filter((_, n) => n && (
        isDot ? plot.series[n].points.show(plot, n) : plot.series[n].width > 1)).map((y) => y[7])"""
    assert sorted(of_plot(page, "Reward", at_step_8)) == [1.016, pytest.approx(2.011, abs=1e-3)]
    expect(page.locator(".smoothed")).to_have_text("partly smoothed")
    page.get_by_label("Smoothing").fill("8")
    expect(page.locator(".smoothed")).to_have_text("smoothed")
    assert min(of_plot(page, "Reward", at_step_8)) < 1.016
    assert sorted(of_plot(page, "Reward", at_step_8, True)) == [1.016, 2.016]


def test_value_of_an_earlier_step_says_so(visit, tmp_path):
    metrics = [{"step": step, "reward/mean": 0.25} for step in range(1, 52)]
    folder = write_run(tmp_path / "live", [], [{"step": 0, "val/reward/mean": 0.5}, *metrics])
    page = visit(folder)
    assert texts(page, ".tile p") == ["0.5at step 0", "0.25from 0.25"]
    expect(chart(page, "Validation").locator(".legend")).to_contain_text("at step 0")
    page = visit(write_run(tmp_path / "other", [], metrics), folder)
    assert texts(page, "tbody tr:has(.run) td:nth-child(3)") == ["–", "0.5 at step 0"]  # noqa: RUF001


@pytest.mark.parametrize("values", [("100.08", "100.16"), ("1,234,567.1", "1,234,567.2")])
def test_different_numbers_read_differently(visit, tmp_path, values):
    low, high = numbers = [float(value.replace(",", "")) for value in values]
    metrics = [
        {"step": step, "reward/mean": value, "response/cut_off": 0.9996}
        for step, value in enumerate(numbers, 1)
    ]
    lines = [
        line(row, sample, reward=value, advantage=value, reward_extras={"part": value})
        for row, sample, value in [(0, 0, low), (0, 1, high), (1, 0, low), (2, 0, high)]
    ]
    page = visit(write_run(tmp_path / "a", [lines], metrics))
    assert texts(page, ".tile p > *") == [values[1], f"from {values[0]}"]
    assert texts(page, ".legend b") == [values[1], "99.96%"]
    labels, ticks = of_plot(page, "Reward", "({axes}) => [axes[1]._values, axes[1]._splits]")
    assert len(ticks) > 1
    assert [float(each.replace(",", "")) for each in labels] == pytest.approx(ticks, rel=1e-12)
    click(page, "Rollouts", "link")
    expect(page.locator(".detail .response .label")).to_have_text(["Best", "Worst"])
    shown = [each.removeprefix("+") for each in texts(page, ".detail .response b")]
    assert (shown[:4].count(values[1]), shown[4:].count(values[0])) == (3, 3)
    assert len(set(texts(page, ".groups b"))) == 3

    folders = [write_run(tmp_path / f"{n}", [], [metrics[n]]) for n in range(2)]
    assert [cell.strip() for cell in texts(visit(*folders), "td:nth-child(3)")] == list(values)
    for folder, value in zip(folders, numbers, strict=True):  # now they are evaluations
        (folder / "run.json").unlink()
        (folder / "report.html").unlink(missing_ok=True)
        write_lines(folder / "responses.jsonl", [line()])
        write_lines(folder / "metrics.jsonl", [{"val/reward/mean": value}])
    assert texts(visit(*folders[::-1]), "td b") == list(values[::-1])


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """Two runs with many charts, long prompts, and long names that differ at their ends."""
    names = ["reward/mean", "response/length/mean", "response/length/max", "policy/entropy"]
    names += ["kl/mean", "optim/grad_norm", "lag/mean", "turns/mean", "tools/calls", "loss"]
    names += ["logprob_gap/mean", "time/validation", "time/step", "response/cut_off"]
    metrics = [
        {"step": step} | {name: (n + step % 3) / 17 for n, name in enumerate(names)}
        for step in range(1, 4)
    ]
    lines = [
        line(row, n, f"{'needle' if row == 25 else 'hay'} {n}\n" + "\n" * 40, "Say" + "\n" * 16)
        for row in range(30)
        for n in range(2)
    ]
    root, name = tmp_path_factory.mktemp("full"), "qwen3_4b_gsm8k_grpo_" * 4
    config = {"model": {"path": "/models/" + "long_" * 30}, "k" * 90: "v" * 200}
    return [
        write_run(root / f"{name}{seed}", [lines] * 3, metrics, config | {"seed": seed})
        for seed in range(2)
    ]


def scroll(page, top):
    assert page.evaluate("(top) => (scrollTo(0, top), scrollY)", top) == top


def test_back_returns_to_each_search_and_to_where_the_page_was_scrolled(visit, full):
    page = visit(full[0])
    scroll(page, 300)
    page.get_by_role("link", name="Rollouts").dispatch_event("click")  # without scrolling to it
    box, found = page.get_by_label("Search all steps"), page.locator(".groups h3")
    expect(found).to_have_text("30 groups")
    search(page, "ne", "6 responses in 3 groups", enter=False)
    search(page, "needle 1", "3 responses in 3 groups", enter=False)  # one query, typed further
    search(page, "hay", "174 responses in 87 groups")
    scroll(page, 250)
    page.locator(".groups").evaluate("(list) => list.scrollTo(0, 500)")
    page.locator(".groups a").nth(12).dispatch_event("click")
    scroll(page, 0)
    page.locator(".groups").evaluate("(list) => list.scrollTo(0, 0)")
    page.go_back()
    page.wait_for_function("() => scrollY === 250")
    assert page.locator(".groups").evaluate("(list) => list.scrollTop") == 500
    for query, title in [("needle 1", "3 responses in 3 groups"), ("", "30 groups")]:
        page.go_back()
        expect(box).to_have_value(query)
        expect(found).to_have_text(title)
    page.go_back()
    page.wait_for_function("() => scrollY === 300")


def test_earlier_search_does_not_filter_a_click_on_a_chart(visit, full):
    page = open_rollouts(visit, full[0])
    search(page, "say", re.compile("180 responses"))
    click(page, "Overview", "link")
    click(page, "Rollouts", "link")
    expect(page.get_by_label("Search all steps")).to_have_value("say")
    click(page, "Overview", "link")
    chart(page, "Reward").locator(".u-over").click()
    expect(page.locator(".groups h3")).to_have_text("30 groups")
    expect(page.get_by_label("Search all steps")).to_have_value("")


def choices(page):
    """The text of the view, and the state of its controls."""
    return page.locator("main:visible").evaluate("""(main) => [
        main.innerText,
        ...[...main.querySelectorAll("input, select, button, details")].map(
            (each) => [each.value, each.ariaPressed, each.open]),
    ]""")


def test_address_holds_all_that_was_chosen(visit, full):
    def assert_survives_a_reload():
        page.mouse.move(0, 0)
        expect(page.locator(".at:not(:empty)")).to_have_count(0)
        before = choices(page)
        page.reload()
        assert choices(page) == before

    page = visit(*full)
    box = chart(page, "Reward").locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 20, steps=3)
    page.mouse.up()
    page.get_by_label("Smoothing").fill("8")
    page.get_by_label("Response length", exact=True).select_option("longest")
    chart(page, "Reward").locator(".legend button").first.click()
    click(page, "Next prompt")
    page.get_by_text("All metrics").click()
    page.get_by_label("Find a metric").fill("lag/")
    expect(page.locator(".all h3")).to_have_text(["lag/mean"])
    assert_survives_a_reload()
    chart(page, "Loss").scroll_into_view_if_needed()
    assert of_plot(page, "Loss", "({scales}) => [scales.x.min, scales.x.max]") == [1, 2]

    click(page, "Rollouts", "link")
    page.get_by_label("Run", exact=True).select_option(index=1)
    search(page, "needle 1&#?=%", "0 responses in 0 groups")
    page.get_by_label("Filter").select_option("Failed")
    assert_survives_a_reload()
    page.get_by_label("Filter").select_option("All responses")
    search(page, "needle", "6 responses in 3 groups")
    click(page, "Early and late")
    page.get_by_label("Early", exact=True).select_option(index=1)
    page.get_by_text("As the model saw it").click()
    assert_survives_a_reload()

    click(page, "Config", "link")
    page.get_by_label("Find a key or value").fill("seed")
    expect(page.locator("tbody tr:visible")).to_have_count(1)
    assert_survives_a_reload()


def test_address_that_names_what_the_page_lacks_still_opens(visit, full):
    page = visit(full[0])
    for keys in ("run=7", "kind=constructor", "step=x", "group=9&filter=valueOf&view=x&listed=x"):
        page.evaluate("(keys) => (location.hash = `rollouts?${keys}`)", keys)
        lacking = keys.split("&")[0].replace("=", " ")
        expect(page.locator(".absence")).to_contain_text(f"holds no responses of {lacking}.")
    page.evaluate("location.hash = 'toString?steps=5-2&smoothing=x&prompt=length&hide=%'")
    assert of_plot(page, "Reward", "({scales}) => [scales.x.min, scales.x.max]") == [0, 3]


# What sticks out of the page, or is cut by its box. A gist is a preview of the prompt beside it.
CUT = """(mayScroll) => [...document.querySelectorAll("body *:not(.gist, select, .uplot *)"),
    ...document.querySelectorAll("canvas")].filter((each) => {
  if (!each.offsetParent || each.matches(".uplot") || each.closest(mayScroll)) return false;
  const box = each.parentElement.closest(".plot") ?? document.documentElement;
  const clips = getComputedStyle(each).overflowX !== "visible" && !each.matches("input, canvas");
  const lost = Math.max(each.scrollWidth - each.clientWidth, each.scrollHeight - each.clientHeight);
  const beyond = each.getBoundingClientRect().right - box.getBoundingClientRect().right;
  return beyond > 1 || (clips && lost > 1);
}).map((each) => each.outerHTML.slice(0, 60))"""


@pytest.mark.parametrize("runs", [1, 2])
def test_long_names_are_whole_at_any_width(visit, full, runs):
    page = visit(*full[:runs])
    for view in ("Overview", "Rollouts", "Config"):
        click(page, view, "link")
        if view == "Rollouts":
            click(page, "Early and late")
        for width in (320, 390, 800, 1280):
            page.set_viewport_size({"width": width, "height": 900})
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(CUT, ".scroll, .turns, .groups") == []


def test_print_has_every_chart_and_cuts_nothing(visit, full):
    page = visit(*full)
    page.emulate_media(color_scheme="dark")
    charts = page.locator("figure").count()
    assert page.locator("canvas").count() < charts
    page.evaluate(f"""matchMedia("print").addEventListener("change", ({{ matches }}) => {{
        if (matches) window.printed = [({CUT})("none"), getComputedStyle(document.body).color];
    }})""")
    for view in ("Overview", "Rollouts", "Config"):
        click(page, view, "link")
        pictures = page.pdf(format="A4").count(b"/SMask")
        assert (pictures >= charts - 1) == (view == "Overview")  # two charts are alike
        assert page.evaluate("printed") == [[], "rgb(28, 29, 33)"]
    click(page, "Overview", "link")
    width = chart(page, "Reward").locator(".plot").evaluate("(area) => area.clientWidth")
    assert of_plot(page, "Reward", "(plot) => plot.width") == width


def test_users_page_is_not_replaced(browser, tmp_path):
    folder, own = write_run(tmp_path / "run", [[line()]]), tmp_path / "index.html"
    own.write_text("<title>My site</title>")
    done = command(folder, "--output", own)
    with browser.new_page() as page:
        page.goto(own.as_uri())
        assert (page.title(), done.exit_code) == ("My site", 2)


def test_images_are_shown_in_prompts_and_turns(visit, run, tmp_path):
    async def agent(chat):
        await chat.generate(max_tokens=4)
        crops = [vision.picture(1, (600, 300)), "Closer.", vision.picture(2)]
        chat.add({"role": "tool", "name": "zoom", "content": crops})
        await chat.generate(max_tokens=4)
        chat.add({"role": "user", "content": vision.picture(3, (30, 30))})

    def widths(where):
        read = "all => Promise.all(all.map(i => i.decode().then(() => i.naturalWidth)))"
        return page.locator(f"{where} img").evaluate_all(read)

    rows = [{"prompt": "Look.", "image": vision.picture(0, (40, 20))}]
    settings = {"model.path": vision.save(tmp_path, "qwen2_5_vl"), "rollout.agent": agent}
    settings |= {"data.train": rows, "rollout.max_response_tokens": 99, "train.steps": 1}
    result = run(settings | {"train.prompts_per_step": 1})
    [lost] = result.path.glob(f"*/*/{result.rollouts()[0]['response_images'][1]['digest']}.jpg")
    lost.write_bytes(lost.read_bytes()[:300])
    page = visit(result.path)
    click(page, "Rollouts", "link")
    expect(page.locator(".prompt .turns .text")).to_have_text("[image]Look.")
    assert widths(".prompt .turns") == widths(".prompt details") == widths(".groups") == [40]
    assert widths(".detail .response") == [256, 30] * 2
    tool, unseen = page.locator(".detail .response").first.locator(".given").all()
    expect(tool.locator(".role")).to_have_text("tool zoom")
    expect(tool.locator(".absent")).to_have_text("24 \u00d7 16")
    expect(tool.locator(".said")).to_have_text(
        "[image]<|vision_end|>Closer.<|vision_start|>[image]"
    )
    expect(unseen.locator(".role")).to_have_text("user · not seen by the model")
