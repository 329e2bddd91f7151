// What a chart draws of its lines.

const DASHES = [[], [6, 4], [2, 3], [9, 3, 2, 3]];
const FEW_POINTS = 40; // so few are marked
const MANY_POINTS = 200; // only a line of more is smoothed unasked
const SMOOTHING = { unasked: 4, most: 12 }; // levels of the slider

const dashOf = (line) => Math.floor(line.colour / COLOURS) % DASHES.length;
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function smoothingOf({ metric, x }) {
  if (metric.startsWith("val/") || x.length < 2) return 0;
  return plotting.smoothing ?? (x.length > MANY_POINTS ? SMOOTHING.unasked : 0);
}

/** An exponential moving average, corrected for its start. */
function smoothed(line) {
  const kept = 1 - 0.2 ** (smoothingOf(line) / 4);
  let [sum, weight] = [0, 0];
  return line.y.map((value) => {
    if (value == null) return value;
    [sum, weight] = [sum * kept + value, weight * kept + 1];
    return sum / weight;
  });
}

/** Back to front: uPlot's settings for each series, with its points. */
function layersOf({ chart, lines, hasBand }, scale) {
  const shown = lines.filter((line) => !line.hidden);
  const colourOf = (line) => themed(`--c${line.colour % COLOURS}`);
  const bare = { points: { show: false }, width: 0, stroke: "transparent" };
  for (const line of shown) line.drawn = smoothed(line);
  if (chart.form === "stack") {
    let below = [];
    const layers = shown.map((line) => {
      below = line.drawn.map((value, at) => value + (below[at] ?? 0));
      const bars = line.x.length <= FEW_POINTS && uPlot.paths.bars({ size: [0.7, 40 * scale] });
      return { ...bare, x: line.x, y: below, fill: colourOf(line), ...(bars && { paths: bars }) };
    });
    return { layers: layers.reverse(), bands: [] };
  }
  const [layers, bands] = [[], []];
  const edges = hasBand && shown[0] === lines[0] && chart.band.map((m) => lines[0].run.series[m]);
  if (edges && edges.every(Boolean)) {
    layers.push(...edges.map(({ x, y }) => ({ ...bare, x, y })));
    bands.push({ series: [2, 1], fill: `${colourOf(lines[0])}1c` });
  }
  const front = [];
  for (const line of shown.toReversed()) {
    const [{ x, y, drawn }, stroke] = [line, colourOf(line)];
    const dash = DASHES[dashOf(line)].map((length) => length * devicePixelRatio * scale);
    const filter = marks(x.length <= FEW_POINTS);
    // A dot is always at a measured value.
    const points = { show: true, size: 5 * scale, fill: stroke, stroke, filter };
    const bold = { x, y: drawn, stroke, width: 1.75 * scale, dash };
    if (smoothingOf(line)) layers.push({ x, y, width: scale, stroke: `${stroke}30`, points });
    front.push({ ...bold, points: smoothingOf(line) ? bare.points : points });
  }
  return { layers: [...layers, ...front], bands };
}

/** A long line marks only the points between two gaps, which would not show otherwise. */
const marks = (all) => (plot, index) => {
  const ys = plot.data[index];
  const own = [...ys.keys()].filter((at) => ys[at] !== undefined);
  const isAlone = (place) => ys[own[place - 1]] == null && ys[own[place + 1]] == null;
  return own.filter((at, place) => ys[at] !== null && (all || isAlone(place)));
};
