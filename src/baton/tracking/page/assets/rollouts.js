// The rollout browser. The address names the group, so that Back and links work.

const LISTED = 100; // groups, before "Show more"

function rollouts() {
  const state = {
    group: null,
    view: "ends",
    query: "",
    filter: null,
    matches: null,
    listed: LISTED,
  };
  const [where, list, detail, extent] = [
    h(".where"),
    h("nav.card.groups"),
    h(".detail"),
    h("p.note.extent"),
  ];
  const go = (group) => (location.hash = group.link);
  const stepsOf = ({ run, kind }) => run[kind].steps;
  const stepLabel = h("output");
  const slider = h("input", {
    type: "range",
    min: 0,
    "aria-label": "Step",
    oninput: () => location.replace(sameRow(stepsOf(state.group)[slider.value]).link),
  });
  const sameRow = ({ groups }) =>
    groups.find((group) => group.row === state.group.row) ?? groups[0];
  const stepper = (by, label, sign) => {
    const onclick = () => go(sameRow(stepsOf(state.group)[Number(slider.value) + by]));
    return h("button", { "aria-label": label, onclick }, sign);
  };
  const [back, forward] = [stepper(-1, "Earlier step", "‹"), stepper(1, "Later step", "›")];
  const steps = h(".stepper", {}, stepLabel, back, slider, forward);

  function search(changes) {
    Object.assign(state, changes, { listed: LISTED });
    state.matches = matcher(state.query, state.filter);
    state.view = state.matches ? "matches" : "ends";
    show(state.group);
  }

  function show(group) {
    const found =
      state.matches &&
      group.run.groups.filter((g) => g.kind === group.kind && state.matches(g).length);
    if (found?.length && !found.includes(group)) return location.replace(found[0].link);
    state.group = group;
    const { run, kind } = group;
    const place = stepsOf(group).findIndex(({ step }) => step === group.step);
    const here = stepsOf(group)[place];
    const moveTo = (to, toKind) => {
      const own = to[toKind].steps.length ? to[toKind].steps : stepsOf(to.groups[0]);
      go(sameRow(nearest(own, group.step)));
    };
    const runs = RUNS.filter((each) => each.groups.length).map((each) => [each, each.name]);
    const kinds = Object.entries(KINDS).filter(([name]) => run[name].steps.length);
    fill(
      where,
      RUNS.length > 1 && menu("Run", runs, run, (to) => moveTo(to, kind)),
      segments("Kind", kinds, kind, (to) => moveTo(run, to)),
    );
    Object.assign(slider, { max: stepsOf(group).length - 1, value: place });
    [back.disabled, forward.disabled] = [place === 0, place === stepsOf(group).length - 1];
    steps.hidden = run.command === "eval";
    steps.inert = Boolean(found);
    stepLabel.textContent = `Step ${number(group.step)}`;
    fill(extent, extentOf(run[kind]));
    showList(found ?? here.groups, found ? null : here.size);
    fill(
      detail,
      found?.length === 0
        ? h("p.empty", {}, `No ${kind} response in this page matches.`)
        : groupView(group, state, () => show(group)),
    );
    highlight(detail, state.query);
  }

  function showList(groups, size) {
    const matching = () =>
      count(total(groups.map((group) => state.matches(group).length)), "response");
    const title =
      size == null
        ? `${matching()} in ${count(groups.length, "group")}`
        : (size > groups.length ? `${number(groups.length)} of ` : "") + count(size, "group");
    const listed = Math.max(state.listed, groups.indexOf(state.group) + 1);
    const more = () => {
      state.listed = listed + LISTED;
      show(state.group);
    };
    const { scrollTop } = list;
    const hadFocus = list.contains(document.activeElement);
    fill(
      list,
      h("h3", {}, title),
      groups.slice(0, listed).map((group) => groupLink(group, group === state.group, size == null)),
      groups.length > listed && h("button", { onclick: more }, "Show more"),
    );
    list.scrollTop = scrollTop;
    const chosen = list.querySelector("[aria-current]");
    if (hadFocus) chosen?.focus({ preventScroll: true });
    requestAnimationFrame(() => chosen?.isConnected && reveal(list, chosen));
  }

  const toolbar = h(
    ".toolbar",
    {},
    where,
    steps,
    searchBox("Search all steps", (query) => search({ query })),
    menu("Filter", FILTERS, null, (filter) => search({ filter })),
  );
  const view = h("main", {}, toolbar, extent, h(".browser", {}, list, detail));

  view.open = (runIndex, kind, step, place) => {
    const named = RUNS[runIndex]?.[kind]?.steps?.find((each) => each.step === Number(step))?.groups[
      place
    ];
    const first = RUNS.find((run) => run.groups.length).groups[0];
    const group = named ?? state.group ?? stepsOf(first).at(-1).groups[0];
    if (named && view.hidden && state.matches && !state.matches(named).length) {
      toolbar.querySelector("[type=search]").value = "";
      toolbar.lastChild.selectedIndex = 0;
      Object.assign(state, { query: "", filter: null, matches: null });
    }
    show(group);
  };
  return view;
}

/** Unlike scrollIntoView, it leaves the page where it is. */
function reveal(list, item) {
  const least = item.offsetTop + item.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(Math.max(list.scrollTop, least), item.offsetTop);
}

function groupLink(group, isCurrent, hasStep) {
  const [low, high] = (group.run.rewards ??= rewardRange(group.run));
  const dot = ({ reward }) =>
    h("i", { style: `left: ${(100 * (reward - low)) / (high - low || 1)}%` });
  return h(
    "a",
    { href: group.link, "aria-current": isCurrent },
    h("span.gist", {}, gist(group).slice(0, 200) || "(empty)"),
    h(
      "span.spread",
      {},
      hasStep && h("span", {}, `step ${number(group.step)}`),
      h(
        "span.dots",
        { title: `Rewards, from ${number(low)} to ${number(high)}` },
        scored(group).map(dot),
      ),
      h("b", { title: "Mean reward" }, number(group.mean, 2)),
    ),
  );
}

function rewardRange(run) {
  const widen = ([low, high], { reward }) => [Math.min(low, reward), Math.max(high, reward)];
  return run.groups.flatMap(scored).reduce(widen, [Infinity, -Infinity]);
}

function extentOf({ size, steps }) {
  const groups = steps.flatMap((step) => step.groups);
  const responses = count(total(groups.map((group) => group.responses.length)), "response");
  const isWhole =
    steps.length === size &&
    steps.every((step) => step.groups.length === step.size) &&
    groups.every((group) => group.responses.length === group.size);
  if (isWhole) return `This page holds all ${responses}.`;
  return (
    `This page holds a sample: ${responses} from ${number(steps.length)} of ${count(size, "step")}, ` +
    "in groups that were chosen without regard to reward. Search covers only these. The run folder has the rest."
  );
}

function noRollouts() {
  const why = RUNS.every((run) => run.command === "sft")
    ? "baton sft samples no responses."
    : "This page holds no responses. A run keeps them in rollouts/ and validation/.";
  return h("main", {}, h("p.empty", {}, why));
}
