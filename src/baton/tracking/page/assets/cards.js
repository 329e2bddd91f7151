// A chart with its title and legend.

const MOST_LINES = 24;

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
  const format = chart.form === "share" ? percent : number;
  const area = h(".plot", { role: "img", "aria-label": `${chart.title} by step` });
  const [at, below] = [h("span.at"), h("")];
  const entry = { chart, format, at, hasBand: chart.band && !byRun };
  const show = (metric) => {
    const wanted = byRun ? all.filter((line) => line.metric === metric) : all;
    entry.lines = byRun ? wanted : wanted.slice(0, MOST_LINES);
    for (const line of entry.lines) line.colour = byRun ? line.run.index : line.place;
    const more = wanted.length - entry.lines.length;
    fill(
      below,
      h(
        ".legend",
        {},
        entry.lines.map((line) => legendKey(line, byRun, format, area)),
      ),
      entry.lines.filter((line) => line.gaps).map((line) => gapsOf(line, byRun)),
      more > 0 && h("p.note", {}, `${count(more, "more line")}: see All metrics.`),
    );
    if (entry.plot) draw(area);
  };
  const choices = chart.lines.map(({ metric, label }) => [metric, label]);
  const [[metric, label]] = choices;
  show(metric);
  plotting.plots.set(area, entry);
  sighting.observe(area);
  const unit = byRun && chart.band ? chart.unit.split(",")[0] : chart.unit;
  const which =
    choices.length > 1 ? menu(chart.title, choices, metric, show) : h("span", {}, label);
  return h(
    "figure.card.chart",
    {},
    h("figcaption", {}, h("h3", {}, chart.title), h("span.unit", {}, unit), at, byRun && which),
    area,
    below,
  );
}

function legendKey(line, byRun, format, area) {
  const onclick = ({ currentTarget }) => {
    line.hidden = !line.hidden;
    currentTarget.setAttribute("aria-pressed", !line.hidden);
    draw(area);
  };
  line.value = h("b", {}, format(line.last));
  const style = `--own: var(--c${line.colour % COLOURS})`;
  return h(
    "button",
    { title: line.metric, "aria-pressed": `${!line.hidden}`, onclick },
    h(`span.key.dash${dashOf(line)}`, { style }),
    byRun ? line.run.name : line.label,
    line.value,
  );
}

function gapsOf(line, byRun) {
  const of = byRun ? ` of ${line.run.name}` : "";
  const steps = `${count(line.gaps, "step")}, from step ${number(line.first_gap)}`;
  return h("p.alarm", {}, `${line.metric}${of} is not finite in ${steps}.`);
}
