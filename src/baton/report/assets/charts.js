// Charts, drawn by uPlot once they scroll into view. All share one cursor and one range of steps.

const TRAINED = RUNS.filter((run) => run.command !== "eval");
const LAST_STEP = Math.max(1, ...TRAINED.map((run) => run.step));
const DOT_REACH = 6; // pixels
// The page cannot measure the paper, so a chart is drawn large, and print.css scales it to fit.
const PRINTED = { width: 320, height: 160, scale: 3 };
const plotting = { smoothing: null, range: null, isPrinting: false, plots: new Map() };

function forget(container) {
  for (const area of container.querySelectorAll(".plot")) {
    sighting.unobserve(area);
    sizing.unobserve(area);
    plotting.plots.get(area).plot?.destroy();
    plotting.plots.delete(area);
  }
}

const sighting = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting && plotting.plots.has(target)) sizing.observe(target);
    }
  },
  { rootMargin: "600px" },
);

const sizing = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const { plot } = plotting.plots.get(target);
    if (!target.clientWidth || plotting.isPrinting) continue;
    if (plot) plot.setSize({ width: target.clientWidth, height: target.clientHeight });
    else draw(target);
  }
});

function redraw() {
  for (const [area, { plot }] of plotting.plots) {
    if (plot || (plotting.isPrinting && area.offsetParent)) draw(area);
  }
}

function setPrinting(isPrinting) {
  if (isPrinting === plotting.isPrinting) return;
  plotting.isPrinting = document.documentElement.classList.toggle("printing", isPrinting);
  redraw();
}

function draw(area) {
  const entry = plotting.plots.get(area);
  const { chart } = entry;
  const { width, height, scale } = plotting.isPrinting
    ? PRINTED
    : { width: area.clientWidth || 300, height: area.clientHeight || 170, scale: 1 };
  const { layers, bands } = layersOf(entry, scale);
  const data = layers.length ? uPlot.join(layers.map(({ x, y }) => [x, y])) : [[]];
  const axis = {
    stroke: themed("--muted"),
    font: `${11 * scale}px ${themed("--sans")}`,
    gap: 6 * scale,
    ticks: { show: false },
    grid: { stroke: themed("--grid"), width: scale },
  };
  const widest = (labels) => Math.max(2, ...(labels ?? []).map((label) => label.length));
  const exact = (tick) =>
    chart.form === "share" ? `${rounded(100 * tick, MOST_DIGITS)}%` : rounded(tick, MOST_DIGITS);
  const margin = chart.form === "stack" && LAST_STEP <= FEW_POINTS ? 0.5 : 0;
  const steps = () => plotting.range ?? [margin, LAST_STEP + margin];
  entry.plot?.destroy();
  entry.plot = new uPlot(
    {
      width: width * scale,
      height: height * scale,
      padding: [10 * scale, (4 + 3.5 * number(LAST_STEP).length) * scale, 0, 0],
      legend: { show: false },
      cursor: {
        y: false,
        points: { show: false },
        sync: { key: "steps" },
        drag: { setScale: false, dist: 6 },
        bind: { dblclick: () => null }, // uPlot's own would zoom out behind the address's back
      },
      scales: {
        x: { time: false, range: steps },
        y: { range: (_, min, max) => heights(chart, min, max) },
      },
      axes: [
        {
          ...axis,
          size: 24 * scale,
          space: 56 * scale,
          grid: { show: false },
          incrs: WHOLE_STEPS,
          values: (_, ticks) => ticks.map((tick) => number(tick)),
        },
        {
          ...axis,
          space: 32 * scale,
          size: (_, labels) => (10 + 7 * widest(labels)) * scale,
          values: (_, ticks) => ticks.map(exact),
        },
      ],
      series: [{}, ...layers.map(({ x, y, ...settings }) => settings)],
      bands,
      hooks: { setCursor: [(plot) => showValues(entry, stepAt(entry, plot))], setSelect: [select] },
    },
    data,
    area,
  );
  entry.plot.over.addEventListener("click", ({ offsetX, offsetY }) =>
    openPoint(pointAt(entry, offsetX, offsetY)),
  );
}

const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) =>
  [1, 2, 5].map((n) => n * 10 ** power),
);

function heights(chart, min, max) {
  if (min == null || (min === 0 && max === 0)) return [0, 1];
  const isFromZero = chart.form !== "plain" || (min >= 0 && (min < max / 2 || min === max));
  const finest = 1e-9 * Math.abs(max); // below it, ticks would outrun MOST_DIGITS
  const pad = Math.max(0.05 * (max - min || Math.abs(max)), finest);
  return [isFromZero ? 0 : min - pad, max + pad];
}

function select(plot) {
  const { left, width } = plot.select;
  if (!width) return;
  const [from, to] = [plot.posToVal(left, "x"), plot.posToVal(left + width, "x")];
  for (const each of plotting.plots.values()) each.plot?.setSelect({ width: 0, height: 0 }, false);
  queueMicrotask(() => change({ steps: `${Math.floor(from)}-${Math.ceil(to)}` }));
}

/** The dot under the pointer, or else the nearest line at the nearest step. */
function pointAt({ plot, lines }, left, top) {
  const points = lines
    .filter((line) => !line.hidden)
    .map((line) => {
      const wanted = plot.posToVal(left, "x");
      const at = line.x.indexOf(least(line.x, (step) => Math.abs(step - wanted)));
      const away = (y) => (y == null ? Infinity : Math.abs(plot.valToPos(y, "y") - top));
      const dx = Math.abs(plot.valToPos(line.x[at], "x") - left);
      return { line, step: line.x[at], dx, dy: Math.min(away(line.y[at]), away(line.drawn[at])) };
    });
  const distance = ({ dx, dy }) => Math.hypot(dx, dy);
  const dots = points.filter((p) => p.line.x.length <= FEW_POINTS && distance(p) <= DOT_REACH);
  const nearest = Math.min(...points.map(({ dx }) => dx));
  return least(dots.length ? dots : points.filter(({ dx }) => dx <= nearest + 1), distance);
}

/** On the chart that is pointed at, it is the step that a click would open. */
function stepAt(entry, plot) {
  const { idx, left, top } = plot.cursor;
  if (idx == null) return null;
  return plot.over.matches(":hover") ? pointAt(entry, left, top)?.step : plot.data[0][idx];
}

function openPoint(point) {
  if (!point) return;
  const { run, metric } = point.line;
  const kind = /^val\/|^time\/validation$/.test(metric) ? "validation" : "training";
  if (!run[kind].steps.length) return;
  go(linkTo("rollouts", { run: run.index, kind, step: point.step }), { scroll: 0 });
}
