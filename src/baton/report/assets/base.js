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

const least = (items, size) => items.reduce((a, b) => (size(b) < size(a) ? b : a), items[0]);
const nearest = (items, step) => least(items, (item) => Math.abs(item.step - step));
const literal = (text) => text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"); // in a pattern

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

// Each group learns where it belongs, and which other groups answer the same prompt.
const VISITS = new Map();
RUNS.forEach((run, index) => {
  run.index = index;
  run.groups = [];
  run.special = new Set(run.special);
  for (const kind of Object.keys(KINDS)) {
    for (const { step, groups } of run[kind].steps) {
      for (const group of groups) {
        const key = JSON.stringify([kind, group.row, group.prompt]);
        if (!VISITS.has(key)) VISITS.set(key, []);
        Object.assign(group, { run, kind, step, visits: VISITS.get(key) });
        group.place = { run: index, kind, step, group: group.id };
        for (const response of group.responses) response.group = group;
        group.visits.push(group);
        run.groups.push(group);
      }
    }
  }
});
