// The first view: warnings, headline figures and charts.

const HEADLINES = [
  ["val/reward/mean", "Validation reward"],
  ["reward/mean", "Training reward"],
  ["val/loss", "Validation loss"],
  ["loss", "Training loss"],
  ["response/length/mean", "Tokens a response"],
  ["policy/entropy", "Entropy"],
  ["time/step", "Seconds a step"],
];

function overview() {
  const [first, ...rest] = DATA.sections.map(({ title, charts }, place) =>
    h(
      "section",
      {},
      h(".heading", {}, h("h2", {}, title), place === 0 && chartControls()),
      h(".grid", {}, charts.flatMap(chartCards)),
    ),
  );
  const hasResults = RUNS.some((run) => Object.keys(run.series).length || run.notes.length);
  return h(
    "main",
    {},
    notices(),
    !hasResults &&
      h("p.empty", {}, "There are no metrics yet. Make the report again after a step."),
    headlines(),
    RUNS.length > 1 && differences(),
    evaluations(),
    first,
    beforeAndAfter(),
    rest,
    first && allMetrics(),
  );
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

function headlines() {
  const shown = HEADLINES.filter(([metric]) => TRAINED.some((run) => run.series[metric]));
  if (!shown.length) return null;
  if (RUNS.length > 1) {
    const row = (run) =>
      [runName(run), progress(run), shown.map(([m]) => number(run.series[m]?.last))].flat();
    return h(
      "section",
      {},
      table(["Run", "Progress", ...shown.map(([, title]) => title)], TRAINED.map(row)),
    );
  }
  const tile = ([metric, title]) => {
    const { first, last, x } = TRAINED[0].series[metric];
    const start = x.length > 1 && h("span", {}, `from ${number(first)}`);
    return h(
      ".tile",
      { title: `${metric}, at its last step and its first` },
      h("h3", {}, title),
      h("p", {}, h("b", {}, number(last)), start),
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
    const [low, high] = ["low", "high"].map((end) => series[`${name}/${end}`]?.last);
    const interval = low != null && h("span.note", {}, ` ${number(low)} to ${number(high)}`);
    return [h("b", {}, number(series[name]?.last)), interval];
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
  const oninput = ({ target }) => {
    plotting.smoothing = 1 - 0.2 ** (target.value / 4);
    redraw();
  };
  const value = plotting.smoothing ? 4 : 0;
  return h(
    ".controls",
    {},
    h("span.hint", {}, "Drag to zoom. Click a step to read it."),
    h("button.reset", { onclick: () => zoom(null) }, "Show all steps"),
    h("label", {}, "Smoothing", h("input", { type: "range", min: 0, max: 12, value, oninput })),
  );
}

/** The prompts that the first run met over the longest span, one at a time. */
function beforeAndAfter() {
  const pairs = RUNS[0].groups.flatMap((group) => {
    const own = group.visits.filter((visit) => visit.run === group.run);
    return own[0] === group && own.at(-1).step > group.step ? [[group, own.at(-1)]] : [];
  });
  if (!pairs.length) return null;
  const span = ([early, late]) => late.step - early.step;
  pairs.sort((a, b) => span(b) - span(a));
  const view = h("section.pair");
  const show = (place) => {
    const [early, late] = pairs[place % pairs.length];
    const next = h(
      "button",
      {
        onclick: () =>
          show(place + 1)
            .querySelector("button")
            .focus(),
      },
      "Next prompt",
    );
    return fill(
      view,
      h(
        ".heading",
        {},
        h("h2", {}, "Early and late"),
        RUNS.length > 1 && runName(early.run),
        h("a.gist", { href: early.link }, gist(early)),
        h(".controls", {}, isShaded(early) && shadeKey(), pairs.length > 1 && next),
      ),
      h(
        ".columns",
        {},
        [early, late].map((group) => responseCard(median(group), `Step ${number(group.step)}`)),
      ),
    );
  };
  return show(0);
}

function allMetrics() {
  const names = [...new Set(TRAINED.flatMap((run) => Object.keys(run.series)))].sort();
  const grid = h(".grid");
  const show = (query) => {
    const card = (metric) =>
      chartCards({ title: metric, form: "plain", lines: [{ metric, label: "" }] });
    const found = names.filter((name) => name.toLowerCase().includes(query.toLowerCase()));
    forget(grid);
    fill(grid, found.length ? found.map(card) : h("p.note", {}, "No metric has that name."));
  };
  const ontoggle = () => grid.firstChild || show("");
  return h(
    "details.all",
    { ontoggle },
    h("summary", {}, `All metrics (${names.length})`),
    searchBox("Find a metric", show),
    grid,
  );
}
