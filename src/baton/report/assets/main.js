// The page's frame, and the view that the address names.

const VIEWS = {
  overview: { title: "Overview", make: overview },
  rollouts: {
    title: "Rollouts",
    make: RUNS.some((run) => run.groups.length) ? rollouts : noRollouts,
  },
  config: { title: "Config", make: settings },
};

function masthead() {
  const [run] = RUNS;
  const written = !run.finished && run.written && `last written ${when(run.written)}`;
  const facts = [run.settings["model.path"], progress(run), written].filter(Boolean);
  for (const [name, view] of Object.entries(VIEWS))
    view.tab = h("a", { href: `#${name}` }, view.title);
  return h(
    "header.masthead",
    {},
    h(
      "",
      {},
      h("span.brand", {}, "baton"),
      h("h1", {}, RUNS.length > 1 ? count(RUNS.length, "run") : run.name),
      h("p.facts", {}, RUNS.length > 1 ? RUNS.map(runName) : facts.join(" · ")),
      h(
        "nav",
        { "aria-label": "Views" },
        Object.values(VIEWS).map((view) => view.tab),
      ),
    ),
  );
}

let current = null;

/** A tab leads back to its view as the reader left it. */
function route() {
  if (!Object.hasOwn(VIEWS, address.view)) address.view = "overview";
  const view = VIEWS[address.view];
  if (current) current.tab.dataset.scroll = scrollY;
  view.element ??= views.appendChild(view.make());
  for (const each of Object.values(VIEWS)) {
    if (each.element) each.element.hidden = each !== view;
    each.tab.setAttribute("aria-current", each === view && "page");
  }
  current = view;
  view.tab.href = linkWith({});
  keepingFocus(view.element, () => view.element.update?.(address.keys));
}

const [header, views] = [masthead(), h("")];
const colophon = h("footer.colophon", {}, `Made by baton ${DATA.version} on ${when(DATA.made)}.`);
document.body.append(header, views, colophon);
new ResizeObserver(() => header.classList.toggle("tall", header.offsetHeight > 64)).observe(header);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
matchMedia("print").addEventListener("change", ({ matches }) => setPrinting(matches));
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(matchMedia("print").matches));
followAddress(route);
