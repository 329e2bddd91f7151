// A chart with its title and legend.

const MOST_LINES = 24;
const NEIGHBOURS = 10; // points on either side, from which a value in the legend is told apart

/** The cards of a chart: one, or for stacked times one a run. */
function chartCards(chart) {
  const linesOf = (runs) => {
    const has = (run, line) => Object.hasOwn(run.series, line.metric);
    return runs.flatMap((run) =>
      chart.lines.flatMap((line, place) =>
        has(run, line) ? [{ ...line, ...run.series[line.metric], run, place }] : [],
      ),
    );
  };
  if (chart.form !== "stack") return [chartCard(chart, linesOf(TRAINED), TRAINED.length > 1)];
  return TRAINED.map((run) => stacked(linesOf([run])))
    .filter((lines) => lines.length)
    .map((lines) => {
      const unit = RUNS.length > 1 ? `${chart.unit}, ${lines[0].run.name}` : chart.unit;
      return chartCard({ ...chart, unit }, lines, false);
    });
}

/** The whole step becomes what its parts leave of it. */
function stacked(lines) {
  const [xs, ...ys] = uPlot.join(lines.map((line) => [line.x, line.y]));
  return lines.map((line, index) => {
    const rest = (at) => Math.max(0, ys[index][at] - total(ys.slice(0, index).map((y) => y[at])));
    const y = xs.map((_, at) => (line.metric === "time/step" ? rest(at) : (ys[index][at] ?? 0)));
    return { ...line, x: xs, y, last: y.at(-1), label: lines.length > 1 ? line.label : "step" };
  });
}

/** Overlaid runs have a line each, of the one metric that a menu names. */
function chartCard(chart, all, byRun) {
  const [at, smoothing, below] = [h("span.at"), h("span.smoothed"), h("")];
  const area = h(".plot", { role: "img", "aria-label": `${chart.title} by step` }, at);
  const entry = { chart, at, hasBand: chart.band && !byRun };
  const metrics = chart.lines.map((line) => line.metric);
  const choices = chart.lines.map(({ metric, label }) => [metric, label]);
  const choose = (metric) => {
    const others = address.keys.getAll("metric").filter((name) => !metrics.includes(name));
    change({ metric: [...others, metric] });
  };
  const which =
    choices.length > 1 ? menu(chart.title, choices, null, choose) : h("span", {}, choices[0][1]);

  function showLines(metric) {
    const wanted = byRun ? all.filter((line) => line.metric === metric) : all;
    entry.lines = byRun ? wanted : wanted.slice(0, MOST_LINES);
    for (const line of entry.lines) {
      line.colour = byRun ? line.run.index : line.place;
      line.id = `${chart.title}.${line.run.index}.${line.metric}`;
    }
    const more = wanted.length - entry.lines.length;
    fill(
      below,
      h(
        ".legend",
        {},
        entry.lines.map((line) => legendKey(line, byRun)),
      ),
      entry.lines.filter((line) => line.gaps).map((line) => gapsOf(line, byRun)),
      more > 0 && h("p.note", {}, `${count(more, "more line")}: see All metrics.`),
    );
    which.selectedIndex = metrics.indexOf(metric);
    showValues(entry, null);
  }

  let [shownMetric, drawn] = [];
  entry.update = (keys) => {
    const metric = metrics.find((name) => keys.has("metric", name)) ?? metrics[0];
    if (metric !== shownMetric) showLines((shownMetric = metric));
    for (const line of entry.lines) {
      line.hidden = keys.has("hide", line.id);
      line.key.setAttribute("aria-pressed", !line.hidden);
    }
    const shown = entry.lines.filter((line) => !line.hidden);
    const smooth = shown.filter(smoothingOf);
    const kind = smooth.length === shown.length ? "smoothed" : "partly smoothed";
    smoothing.textContent = smooth.length ? kind : "";
    smoothing.title = smooth.map((line) => (byRun ? line.run.name : line.metric)).join(", ");
    const wanted = JSON.stringify([plotting.range, shown.map((l) => [l.id, smoothingOf(l)])]);
    if (entry.plot && wanted !== drawn) draw(area);
    drawn = wanted;
  };
  plotting.plots.set(area, entry);
  sighting.observe(area);
  const unit = byRun && chart.band ? chart.unit.split(",")[0] : chart.unit;
  const title = h("", {}, h("h3", {}, chart.title), " ", unit, " ", smoothing);
  return h("figure.card.chart", {}, h("figcaption", {}, title, byRun && which), area, below);
}

function legendKey(line, byRun) {
  const onclick = () => {
    const others = address.keys.getAll("hide").filter((id) => id !== line.id);
    change({ hide: line.hidden ? others : [...others, line.id] });
  };
  [line.value, line.asOf] = [h("b"), asOf(line, line.run)];
  const style = `--own: var(--c${line.colour % COLOURS})`;
  return (line.key = h(
    "button",
    { title: line.metric, onclick },
    h(`span.key.dash${dashOf(line)}`, { style }),
    h("span", {}, byRun ? line.run.name : line.label),
    line.value,
    line.asOf,
  ));
}

/** Goes beside a line's last value, if that is older than the run's last step. */
const asOf = ({ x }, run) =>
  x.at(-1) < run.step && h("span.as-of", {}, `at step ${number(x.at(-1))}`);

/** The legend has each line's value at the step, unsmoothed, and without a step its last. */
function showValues({ chart, lines, at }, step) {
  const format = chart.form === "share" ? percent : number;
  const places = lines.map(({ x }) => (step == null ? x.length - 1 : x.indexOf(step)));
  const values = lines.map((line, n) => (step == null ? line.last : line.y[places[n]]));
  at.textContent = step == null ? "" : `step ${number(step)}`;
  lines.forEach((line, n) => {
    const near = line.y.slice(Math.max(0, places[n] - NEIGHBOURS), places[n] + NEIGHBOURS + 1);
    line.value.textContent = format(values[n], [...values, ...near, line.first]);
    if (line.asOf) line.asOf.style.visibility = step == null ? "" : "hidden";
  });
}

function gapsOf(line, byRun) {
  const of = byRun ? ` of ${line.run.name}` : "";
  const steps = `${count(line.gaps, "step")}, from step ${number(line.first_gap)}`;
  return h("p.alarm", {}, `${line.metric}${of} is not finite in ${steps}.`);
}
