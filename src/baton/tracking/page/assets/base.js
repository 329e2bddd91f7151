// The data, and what all views share. Text enters the page only as text nodes, never as markup.

const DATA = JSON.parse(document.getElementById("data").textContent);
const RUNS = DATA.runs;
const KINDS = { training: "Training", validation: "Validation" };
const COLOURS = 8;

/** An element, from a tag with classes such as "p.note.small", its attributes and its children. */
function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

function number(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e9)) return Number(value.toPrecision(2)).toExponential();
  const rounding =
    size >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits };
  return (value + 0).toLocaleString("en", rounding).replace("-", "−");
}

const percent = (value) => (value == null ? "–" : `${number(100 * value)}%`);
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const total = (values) => values.reduce((sum, value) => sum + (value ?? 0), 0);
const when = (seconds) =>
  new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
const nearest = (items, step) =>
  items.reduce((a, b) => (Math.abs(b.step - step) < Math.abs(a.step - step) ? b : a));

const swatch = (colour) => h("span.swatch", { style: `--own: var(--c${colour % COLOURS})` });
const runName = (run) => h("span.run", {}, swatch(run.index), run.name);
const section = (title, ...children) => h("section", {}, h("h2", {}, title), children);

function table(head, rows) {
  const row = (tag, cells) =>
    h(
      "tr",
      {},
      cells.map((cell) => h(tag, {}, cell)),
    );
  const body = h(
    "tbody",
    {},
    rows.map((cells) => row("td", cells)),
  );
  return h(".card.scroll", {}, h("table", {}, h("thead", {}, row("th", head)), body));
}

/** `choices` are pairs of a value and its label. */
function segments(label, choices, chosen, choose) {
  const button = ([value, text]) =>
    h("button", { "aria-pressed": `${value === chosen}`, onclick: () => choose(value) }, text);
  return h(".segments", { role: "group", "aria-label": label }, choices.map(button));
}

function menu(label, choices, chosen, choose) {
  const onchange = (event) => choose(choices[event.target.selectedIndex][0]);
  const options = choices.map(([value, text]) => h("option", { selected: value === chosen }, text));
  return h("select", { "aria-label": label, onchange }, options);
}

function searchBox(label, search) {
  let timer;
  const oninput = (event) => {
    clearTimeout(timer);
    timer = setTimeout(() => search(event.target.value), 120);
  };
  return h("input", { type: "search", placeholder: label, "aria-label": label, oninput });
}

// Each group learns where it belongs, and which other groups answer the same prompt.
const VISITS = new Map();
RUNS.forEach((run, index) => {
  run.index = index;
  run.groups = [];
  for (const kind of Object.keys(KINDS)) {
    for (const { step, groups } of run[kind].steps) {
      groups.forEach((group, place) => {
        const key = JSON.stringify([kind, group.row, group.prompt]);
        if (!VISITS.has(key)) VISITS.set(key, []);
        Object.assign(group, { run, kind, step, visits: VISITS.get(key) });
        group.link = `#rollouts/${index}/${kind}/${step}/${place}`;
        group.visits.push(group);
        run.groups.push(group);
      });
    }
  }
});
