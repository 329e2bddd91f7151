// Charts, drawn by uPlot once they scroll into view. All share one cursor and one range of steps.

const TRAINED = RUNS.filter((run) => run.command !== "eval");
const LAST_STEP = Math.max(1, ...TRAINED.map((run) => run.step));
const DASHES = [[], [6, 4], [2, 3], [9, 3, 2, 3]];
const FEW_POINTS = 40; // so few are marked, and never smoothed unasked
const plotting = { smoothing: LAST_STEP > 200 ? 0.8 : 0, range: null, plots: new Map() };

const dashOf = (line) => Math.floor(line.colour / COLOURS) % DASHES.length;
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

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
    if (!target.clientWidth) continue;
    if (plot) plot.setSize({ width: target.clientWidth, height: target.clientHeight });
    else draw(target);
  }
});

function redraw() {
  for (const [area, { plot }] of plotting.plots) if (plot) draw(area);
}

function zoom(range) {
  plotting.range = range;
  const [min, max] = range ?? [0, LAST_STEP];
  for (const { plot } of plotting.plots.values()) plot?.setScale("x", { min, max });
  document.body.classList.toggle("zoomed", Boolean(range));
}

/** An exponential moving average, corrected for its start. */
function smoothed(values) {
  let [sum, weight] = [0, 0];
  return values.map((value) => {
    if (value == null) return value;
    [sum, weight] = [sum * plotting.smoothing + value, weight * plotting.smoothing + 1];
    return sum / weight;
  });
}

/** What to draw, back to front: uPlot's settings for each series, with its points. */
function layersOf({ chart, lines, hasBand }) {
  const shown = lines.filter((line) => !line.hidden);
  const colourOf = (line) => themed(`--c${line.colour % COLOURS}`);
  const bare = { points: { show: false }, width: 0, stroke: "transparent" };
  const smooth = (line) => (line.metric.startsWith("val/") ? line.y : smoothed(line.y));
  if (chart.form === "stack") {
    let below = [];
    const layers = shown.map((line) => {
      below = smooth(line).map((value, at) => value + (below[at] ?? 0));
      const paths = line.x.length <= FEW_POINTS ? uPlot.paths.bars({ size: [0.7, 40] }) : undefined;
      return { ...bare, x: line.x, y: below, fill: colourOf(line), ...(paths && { paths }) };
    });
    return { layers: layers.reverse(), bands: [] };
  }
  const [layers, bands] = [[], []];
  const edges = hasBand && shown[0] === lines[0] && chart.band.map((m) => lines[0].run.series[m]);
  if (edges && edges.every(Boolean)) {
    layers.push(
      ...edges.map((edge) => ({ ...bare, x: edge.x, y: smooth({ ...lines[0], ...edge }) })),
    );
    bands.push({ series: [2, 1], fill: `${colourOf(lines[0])}1c` });
  }
  for (const line of plotting.smoothing ? shown : []) {
    layers.push({ ...bare, x: line.x, y: line.y, width: 1, stroke: `${colourOf(line)}30` });
  }
  for (const line of shown.toReversed()) {
    const stroke = colourOf(line);
    const points = {
      show: true,
      size: 5,
      fill: stroke,
      filter: marks(line.x.length <= FEW_POINTS),
    };
    const dash = DASHES[dashOf(line)].map((length) => length * devicePixelRatio);
    layers.push({ x: line.x, y: smooth(line), stroke, width: 1.75, dash, points });
  }
  return { layers, bands };
}

/** A long line marks only the points between two gaps, which would not show otherwise. */
const marks = (all) => (plot, index) => {
  const ys = plot.data[index];
  const own = [...ys.keys()].filter((at) => ys[at] !== undefined);
  const isAlone = (place) => ys[own[place - 1]] == null && ys[own[place + 1]] == null;
  return own.filter((at, place) => ys[at] !== null && (all || isAlone(place)));
};

function draw(area) {
  const entry = plotting.plots.get(area);
  const { chart, lines, format } = entry;
  const { layers, bands } = layersOf(entry);
  const data = layers.length ? uPlot.join(layers.map(({ x, y }) => [x, y])) : [[]];
  const axis = {
    stroke: themed("--muted"),
    font: `11px ${themed("--sans")}`,
    ticks: { show: false },
    grid: { stroke: themed("--grid"), width: 1 },
  };
  const widest = (labels) => Math.max(2, ...(labels ?? []).map((label) => label.length));
  const margin = chart.form === "stack" && LAST_STEP <= FEW_POINTS ? 0.5 : 0;
  const steps = () => plotting.range ?? [margin, LAST_STEP + margin];
  entry.plot?.destroy();
  entry.plot = new uPlot(
    {
      width: area.clientWidth || 300,
      height: area.clientHeight || 170,
      padding: [10, 4 + 3.5 * number(LAST_STEP).length, 0, 0],
      legend: { show: false },
      cursor: {
        y: false,
        points: { show: false },
        sync: { key: "steps" },
        drag: { setScale: false, dist: 6 },
      },
      scales: {
        x: { time: false, range: steps },
        y: { range: (_, min, max) => heights(chart, min, max) },
      },
      axes: [
        {
          ...axis,
          size: 24,
          gap: 6,
          space: 56,
          grid: { show: false },
          incrs: WHOLE_STEPS,
          values: (_, ticks) => ticks.map((tick) => number(tick)),
        },
        {
          ...axis,
          gap: 6,
          space: 32,
          size: (_, labels) => 10 + 7 * widest(labels),
          values: (_, ticks) => ticks.map((tick) => format(tick, 5)),
        },
      ],
      series: [{}, ...layers.map(({ x, y, ...settings }) => settings)],
      bands,
      hooks: { setCursor: [(plot) => showValues(entry, plot)], setSelect: [select] },
    },
    data,
    area,
  );
  entry.plot.over.addEventListener("click", () => openStep(lines, entry.step));
}

const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) =>
  [1, 2, 5].map((n) => n * 10 ** power),
);

function heights(chart, min, max) {
  if (min == null || (min === 0 && max === 0)) return [0, 1];
  const isFromZero = chart.form !== "plain" || (min >= 0 && (min < max / 2 || min === max));
  const pad = 0.05 * (max - min || Math.abs(max));
  return [isFromZero ? 0 : min - pad, max + pad];
}

function select(plot) {
  const { left, width } = plot.select;
  if (!width) return;
  const range = [plot.posToVal(left, "x"), plot.posToVal(left + width, "x")];
  for (const each of plotting.plots.values()) each.plot?.setSelect({ width: 0, height: 0 }, false);
  zoom([Math.floor(range[0]), Math.ceil(range[1])]);
}

/** The legend has each line's value at the cursor, unsmoothed, and else its last. */
function showValues(entry, plot) {
  entry.step = plot.cursor.idx == null ? null : plot.data[0][plot.cursor.idx];
  entry.at.textContent = entry.step == null ? "" : `step ${number(entry.step)}`;
  for (const line of entry.lines) {
    const value = entry.step == null ? line.last : line.y[line.x.indexOf(entry.step)];
    line.value.textContent = entry.format(value);
  }
}

function openStep(lines, step) {
  const line = lines.find((each) => !each.hidden);
  const kind = line?.metric.startsWith("val/") ? "validation" : "training";
  const steps = line?.run[kind].steps;
  if (step != null && steps?.length) location.hash = nearest(steps, step).groups[0].link;
}
