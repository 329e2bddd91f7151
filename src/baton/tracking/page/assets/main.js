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

function route() {
  const [name, ...place] = location.hash.slice(1).split("/");
  const view = Object.hasOwn(VIEWS, name) ? VIEWS[name] : VIEWS.overview;
  view.element ??= views.appendChild(view.make());
  view.element.open?.(...place);
  if (view === current) return;
  if (current) current.scroll = scrollY;
  for (const each of Object.values(VIEWS)) {
    if (each.element) each.element.hidden = each !== view;
    each.tab.setAttribute("aria-current", each === view && "page");
  }
  current = view;
  scrollTo(0, view.scroll ?? 0);
}

const views = h("");
const colophon = h("footer.colophon", {}, `Made by baton ${DATA.version} on ${when(DATA.made)}.`);
document.body.append(masthead(), views, colophon);
addEventListener("hashchange", route);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
route();
