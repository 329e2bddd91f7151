// The rollout browser.

const LISTED = 100; // groups, before "Show more"

function rollouts() {
  let group; // the one that is shown
  const [where, list, detail, extent, absence] = [
    h(".where"),
    h("nav.card.groups"),
    h(".detail"),
    h("p.note.extent"),
    h("p.notice.remark.absence"),
  ];
  const stepsOf = ({ run, kind }) => run[kind].steps;
  const sameRow = ({ groups }) => groups.find(({ row }) => row === group.row) ?? groups[0];
  const toStep = (place, goesOn) => change(sameRow(stepsOf(group)[place]).place, goesOn);
  const [stepLabel, stepSlider] = [h("output"), slider("Step", toStep)];
  const stepper = (by, label, sign) => {
    const onclick = () => toStep(Number(stepSlider.value) + by);
    return h("button", { "aria-label": label, onclick }, sign);
  };
  const [back, forward] = [stepper(-1, "Earlier step", "‹"), stepper(1, "Later step", "›")];
  const steps = h(".stepper", {}, stepLabel, back, stepSlider, forward);
  const anew = { view: null, listed: null };
  const box = searchBox("Search all steps", anew);
  const filters = Object.entries(FILTERS).map(([name, { title }]) => [name, title]);
  const filterMenu = menu("Filter", filters, "", (filter) => change({ filter, ...anew }));

  function update(keys) {
    const named = groupNamed(keys);
    const { run, kind } = named;
    const pattern = patternOf(box.read());
    const filter = Object.hasOwn(FILTERS, keys.get("filter")) ? keys.get("filter") : "";
    filterMenu.value = FILTERS[filter].title;
    const ofKind = run.groups.filter((each) => each.kind === kind);
    const found = pattern || filter ? search(ofKind, pattern, FILTERS[filter]) : null;
    group = found?.size && !found.has(named) ? found.keys().next().value : named;
    const here = nearest(stepsOf(group), group.step);
    const groups = found ? [...found.keys()] : here.groups;
    const means = groups.map((each) => each.mean);
    showToolbar(stepsOf(group).indexOf(here), found);
    fill(extent, extentOf(run[kind]));
    fill(absence, !found && absenceOf(keys, group)).hidden = !absence.firstChild;
    showList(groups, means, found ? titleOfMatches(found) : titleOfStep(here), found);
    const of = RUNS.length > 1 ? `of ${run.name} ` : "";
    fill(
      detail,
      found?.size === 0
        ? h("p.empty", {}, `No ${kind} response ${of}in this page matches.`)
        : groupView(group, found?.get(group), means),
    );
    highlight(detail, pattern);
  }

  function showToolbar(place, isSearching) {
    const { run, kind } = group;
    const moveTo = (to, toKind) => {
      const own = to[toKind].steps.length ? to[toKind].steps : stepsOf(to.groups[0]);
      change(sameRow(nearest(own, group.step)).place);
    };
    const runs = RUNS.filter((each) => each.groups.length).map((each) => [each, each.name]);
    const kinds = Object.entries(KINDS).filter(([name]) => run[name].steps.length);
    fill(
      where,
      RUNS.length > 1 && menu("Run", runs, run, (to) => moveTo(to, kind)),
      segments("Kind", kinds, kind, (to) => moveTo(run, to)),
    );
    Object.assign(stepSlider, { max: stepsOf(group).length - 1, value: place });
    [back.disabled, forward.disabled] = [place === 0, place === stepsOf(group).length - 1];
    steps.hidden = run.command === "eval";
    steps.inert = Boolean(isSearching);
    stepLabel.textContent = `Step ${number(group.step)}`;
  }

  function showList(groups, means, title, hasSteps) {
    const asked = Number(address.keys.get("listed")) || 0;
    const listed = Math.max(LISTED, asked, groups.indexOf(group) + 1);
    const more = () => change({ listed: listed + LISTED }, true);
    const { scrollTop } = list;
    fill(
      list,
      h("h3", {}, title),
      groups.slice(0, listed).map((each) => groupLink(each, each === group, hasSteps, means)),
      groups.length > listed && h("button", { onclick: more }, "Show more"),
    );
    list.scrollTop = scrollTop;
    if (list.revealed !== group && groups.length)
      reveal(list, list.querySelector("[aria-current]"));
    list.revealed = group;
  }

  const toolbar = h(".toolbar", {}, where, steps, box, filterMenu);
  const view = h("main", {}, toolbar, extent, absence, h(".browser", {}, list, detail));
  return Object.assign(view, { update });
}

/** The nearest that the page holds to what the address names, and by default the latest. */
function groupNamed(keys) {
  const held = RUNS.filter((run) => run.groups.length);
  const run = held.find(({ index }) => keys.has("run", index)) ?? held[0];
  const kinds = Object.keys(KINDS).filter((kind) => run[kind].steps.length);
  const { steps } = run[kinds.find((kind) => keys.has("kind", kind)) ?? kinds[0]];
  const { groups } = keys.has("step") ? nearest(steps, Number(keys.get("step"))) : steps.at(-1);
  return groups.find(({ id }) => keys.has("group", id)) ?? groups[0];
}

function absenceOf(keys, { place }) {
  const key = Object.keys(place).find((name) => keys.has(name) && !keys.has(name, place[name]));
  if (!key) return null;
  const instead =
    key === "step" ? `Step ${number(place.step)} is the nearest.` : "This is another.";
  return `This page holds no responses of ${key} ${keys.get(key)}. ${instead}`;
}

const titleOfStep = ({ size, groups, stored }) =>
  (size > groups.length ? `${number(groups.length)} of ` : "") +
  count(size, stored ? "kept group" : "group");

function titleOfMatches(found) {
  const responses = count(total([...found.values()].map((each) => each.length)), "response");
  const byPrompt = found.byPrompt ? `, ${number(found.byPrompt)} by the prompt alone` : "";
  return `${responses} in ${count(found.size, "group")}${byPrompt}`;
}

/** Unlike scrollIntoView, it leaves the page where it is. */
function reveal(list, item) {
  const least = item.offsetTop + item.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(Math.max(list.scrollTop, least), item.offsetTop);
}

function groupLink(group, isCurrent, hasStep, means) {
  const [low, high] = (group.run.rewards ??= rewardRange(group.run));
  const dot = ({ reward }) =>
    h("i", { style: `left: ${(100 * (reward - low)) / (high - low || 1)}%` });
  const image = [...group.prompt, group].find((each) => each.images)?.images[0];
  return h(
    "a",
    { href: linkWith(group.place), "aria-current": isCurrent },
    image && Object.hasOwn(group.run.thumbnails, image[0]) && imageView(image, group.run),
    h("span.gist", {}, gist(group).slice(0, 200) || "(empty)"),
    h(
      "span.spread",
      {},
      hasStep && h("span", {}, `step ${number(group.step)}`),
      group.extreme && h("span.extreme", { title: keptAs(group) }, group.extreme),
      h(
        "span.dots",
        { title: `Rewards, from ${number(low, [high])} to ${number(high, [low])}` },
        scored(group).map(dot),
      ),
      h("b", { title: "Mean reward" }, number(group.mean, means)),
    ),
  );
}

function rewardRange(run) {
  const widen = ([low, high], { reward }) => [Math.min(low, reward), Math.max(high, reward)];
  return run.groups.flatMap(scored).reduce(widen, [Infinity, -Infinity]);
}

function extentOf({ size, files, steps }) {
  const groups = steps.flatMap((step) => step.groups);
  const responses = count(total(groups.map((group) => group.responses.length)), "response");
  const isWhole =
    steps.length === files &&
    steps.every((step) => step.groups.length === step.size) &&
    groups.every((group) => group.responses.length === group.size);
  const part = steps.findLast((step) => step.stored);
  const isFolderWhole = !part && files === size;
  if (isWhole && isFolderWhole) return `This page holds all ${responses}.`;
  const but = groups.some((group) => group.extreme) ? ", but for those marked best or worst" : "";
  const page =
    `This page holds a sample: ${responses} from ${number(steps.length)} of ${count(size, "step")}, ` +
    `in groups that were chosen without regard to reward${but}. Search covers only these. `;
  if (isFolderWhole) return `${page}The run folder has the rest.`;
  const share = part
    ? `${number(part.stored)} of the ${count(part.sampled, "response")} of step ${number(part.step)}`
    : `the responses of ${number(files)} of those steps`;
  return `${page}The run folder keeps only a share: ${share}. The metrics cover all responses.`;
}

function noRollouts() {
  const why = RUNS.every((run) => ["sft", "dpo"].includes(run.command))
    ? `baton ${RUNS[0].command} samples no responses.`
    : "This page holds no responses. A run keeps them in rollouts/ and validation/, as tracking.rollouts says.";
  return h("main", {}, h("p.empty", {}, why));
}
