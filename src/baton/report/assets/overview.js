// The first view: warnings, headline figures and charts.

const HEADLINES = [
  ["val/reward/mean", "Validation reward"],
  ["reward/mean", "Training reward"],
  ["val/accuracy", "Validation accuracy"],
  ["val/loss", "Validation loss"],
  ["loss", "Training loss"],
  ["response/length/mean", "Tokens a response"],
  ["policy/entropy", "Entropy"],
  ["time/step", "Seconds a step"],
];

function overview() {
  const [controls, pair] = [chartControls(), beforeAndAfter()];
  const all = DATA.sections.length > 0 && allMetrics();
  const [first, ...rest] = DATA.sections.map(({ title, charts }, place) =>
    h(
      "section",
      {},
      h(".heading", {}, h("h2", {}, title), place === 0 && controls),
      h(".grid", {}, charts.flatMap(chartCards)),
    ),
  );
  const hasResults = RUNS.some((run) => Object.keys(run.series).length || run.notes.length);
  const view = h(
    "main",
    {},
    notices(),
    !hasResults &&
      h("p.empty", {}, "There are no metrics yet. Make the report again after a step."),
    headlines(),
    RUNS.length > 1 && differences(),
    evaluations(),
    first,
    pair,
    rest,
    all,
  );
  view.update = (keys) => {
    for (const part of [controls, pair, all]) if (part) part.update(keys);
    for (const entry of plotting.plots.values()) entry.update(keys);
  };
  return view;
}

function notices() {
  const notice = (run, kind, label, text) =>
    h(
      `.notice.${kind}`,
      {},
      h("b", {}, label),
      h("p", {}, RUNS.length > 1 && [runName(run), ": "], text),
    );
  const all = [
    ...RUNS.flatMap((run) =>
      run.findings.map((f) => notice(run, "warning", `Step ${number(f.step)}`, f.text)),
    ),
    ...RUNS.flatMap((run) => run.notes.map((note) => notice(run, "remark", "Note", note))),
  ];
  return all.length > 0 && h("section.notices", { "aria-label": "Warnings and notes" }, all);
}

const finite = (value, among) => (value == null ? "not finite" : number(value, among));

function headlines() {
  const shown = HEADLINES.filter(([metric]) => TRAINED.some((run) => run.series[metric]));
  if (!shown.length) return null;
  if (RUNS.length > 1) {
    const cell = (run, metric) => {
      const [line, among] = [run.series[metric], TRAINED.map((each) => each.series[metric]?.last)];
      return line ? [finite(line.last, [...among, line.first]), " ", asOf(line, run)] : "–";
    };
    const row = (run) => [runName(run), progress(run), ...shown.map(([m]) => cell(run, m))];
    return h(
      "section",
      {},
      table(["Run", "Progress", ...shown.map(([, title]) => title)], TRAINED.map(row)),
    );
  }
  const tile = ([metric, title]) => {
    const line = TRAINED[0].series[metric];
    const { first, first_step, last, x } = line;
    const since = first_step > 1 ? ` at step ${number(first_step)}` : "";
    const start = x.length > 1 && h("span", {}, `from ${finite(first, [last])}${since}`);
    return h(
      ".tile",
      { title: `${metric}, at its last step and its first` },
      h("h3", {}, title),
      h("p", {}, h("b", {}, finite(last, [first])), asOf(line, TRAINED[0]), start),
    );
  };
  return h("section.card.tiles", {}, shown.map(tile));
}

function progress(run) {
  if (run.command === "eval") return run.finished ? "evaluation" : "unfinished evaluation";
  if (run.finished) return `finished after ${count(run.step, "step")}`;
  const steps = Number(run.settings["train.steps"]);
  return `at step ${number(run.step)}${steps ? ` of ${number(steps)}` : ""}`;
}

function evaluations() {
  const runs = RUNS.filter((run) => run.command === "eval" && run.finished);
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.series)))];
  const hasInterval = (name) => names.includes(`${name}/low`);
  const own = names.filter((name) => !/\/(low|high)$/.test(name));
  const cell = ({ series }, name) => {
    const valuesIn = (own) => ["", "/low", "/high"].map((end) => own[name + end]?.last);
    const among = runs.flatMap((run) => valuesIn(run.series));
    const [value, low, high] = valuesIn(series).map((each) => number(each, among));
    const interval = series[`${name}/low`] && h("span.note", {}, ` ${low} to ${high}`);
    return [h("b", {}, value), interval];
  };
  const rows = [...own.filter(hasInterval), ...own.filter((name) => !hasInterval(name))].map(
    (name) => [h("code", {}, name), ...runs.map((run) => cell(run, name))],
  );
  return (
    runs.length > 0 &&
    section("Evaluation, with 95% intervals", table(["Metric", ...runs.map(runName)], rows))
  );
}

function chartControls() {
  const smoothing = slider("Smoothing", (level, goesOn) => change({ smoothing: level }, goesOn));
  smoothing.max = SMOOTHING.most;
  const hint = h("span.hint", {}, "Drag to zoom. Click a step to read it.");
  const reset = h("button", { onclick: () => change({ steps: null }) }, "Show all steps");
  const isLong = TRAINED.some((run) => run.step > MANY_POINTS);
  const update = (keys) => {
    const level = keys.get("smoothing")?.match(/^\d+$/);
    const [from, to] = (keys.get("steps")?.match(/^(\d{1,9})-(\d{1,9})$/) ?? [])
      .slice(1)
      .map(Number);
    plotting.smoothing = level ? Math.min(level[0], SMOOTHING.most) : null;
    plotting.range = from < to ? [from, to] : null;
    smoothing.value = plotting.smoothing ?? (isLong ? SMOOTHING.unasked : 0);
    [hint.hidden, reset.hidden] = [Boolean(plotting.range), !plotting.range];
  };
  const controls = h(".controls", {}, hint, reset, h("label", {}, "Smoothing", smoothing));
  return Object.assign(controls, { update });
}

/** The prompts that the first run met over the longest span, one at a time. */
function beforeAndAfter() {
  const pairs = RUNS[0].groups.flatMap((group) => {
    const own = fairVisits(group);
    return own[0] === group && own.at(-1).step > group.step ? [[group, own.at(-1)]] : [];
  });
  if (!pairs.length) return null;
  const span = ([early, late]) => late.step - early.step;
  pairs.sort((a, b) => span(b) - span(a));
  const view = h("section.pair");
  view.update = (keys) => {
    const place = pairs[Number(keys.get("prompt"))] ? Number(keys.get("prompt")) : 0;
    const [early, late] = pairs[place];
    const onclick = () => change({ prompt: (place + 1) % pairs.length });
    const next = pairs.length > 1 && h("button", { onclick }, "Next prompt");
    const shown = [early, late].map(median);
    fill(
      view,
      h(
        ".heading",
        {},
        h("h2", {}, "Early and late"),
        RUNS.length > 1 && runName(early.run),
        h("a.gist", { href: linkTo("rollouts", early.place) }, gist(early)),
        h(".controls", {}, isShaded(early) && shadeKey(), next),
      ),
      h(
        ".columns",
        {},
        shown.map((each) => responseCard(each, shown, `Step ${number(each.group.step)}`)),
      ),
    );
  };
  return view;
}

function allMetrics() {
  const names = [...new Set(TRAINED.flatMap((run) => Object.keys(run.series)))].sort();
  const [box, grid] = [searchBox("Find a metric"), h(".grid")];
  const view = disclosure("details.all", "all", `All metrics (${names.length})`, box, grid);
  const card = (metric) =>
    chartCards({ title: metric, form: "plain", lines: [{ metric, label: "" }] });
  let shown;
  view.update = (keys) => {
    const query = box.read().toLowerCase();
    const wanted = (view.open = keys.has("all")) ? query : null;
    if (wanted === shown) return;
    shown = wanted;
    const found = names.filter((name) => name.toLowerCase().includes(query));
    const none = h("p.note", {}, "No metric has that name.");
    forget(grid);
    fill(grid, view.open && (found.length ? found.map(card) : none));
  };
  return view;
}
