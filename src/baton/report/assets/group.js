// One prompt with its responses.

/** `matches` are its responses that a search found, and `means` those of the groups beside it. */
function groupView(group, matches, means) {
  const views = [
    scored(group).length > 1 && ["ends", "Best and worst"],
    ["all", group.size > 1 ? `All ${number(group.responses.length)}` : "Response"],
    group.visits.length > 1 && ["visits", "Early and late"],
    matches && ["matches", "Matches"],
  ].filter(Boolean);
  const [view] =
    views.find(([name]) => address.keys.has("view", name)) ?? views.at(matches ? -1 : 0);
  const choose = (chosen) => change({ view: chosen });
  const card = (response) => responseCard(response, group.responses);
  const cards = {
    ends: () => ends(group),
    all: () => group.responses.map(card),
    visits: () => earlyAndLate(group),
    matches: () => matches.map(card),
  }[view]();
  const lost = group.size - group.responses.length;
  return [
    promptCard(group, means),
    h(
      ".heading",
      {},
      segments("View", views, view, choose),
      h(".controls", {}, isShaded(group) && shadeKey()),
    ),
    lost > 0 &&
      h(
        "p.note",
        {},
        `The page leaves out ${number(lost)} of this group's ${number(group.size)} responses.`,
      ),
    h(cards.length > 1 ? ".columns" : "", {}, cards),
  ];
}

const keptAs = ({ extreme }) => extreme && `kept for the ${extreme} mean reward`;

function promptCard(group, means) {
  const facts = [
    `step ${number(group.step)}`,
    `group ${group.id}`,
    `mean reward ${number(group.mean, means)}`,
    keptAs(group),
  ].filter(Boolean);
  return h(
    "article.card.prompt",
    {},
    h(
      "header",
      {},
      h("span.label", {}, "Prompt"),
      RUNS.length > 1 && runName(group.run),
      facts.map((fact) => h("span", {}, fact)),
    ),
    h(
      ".turns",
      {},
      group.prompt.map((turn) => turnView(turn, group.run, true)),
    ),
    group.templated &&
      disclosure("details", "template", "As the model saw it", [
        imagesView(group, group.run),
        h(".text", {}, group.templated),
      ]),
  );
}

function ends(group) {
  const [best, worst] = [scored(group)[0], scored(group).at(-1)];
  const isTied = best.reward === worst.reward;
  return [
    responseCard(best, group.responses, isTied ? "Tied" : "Best"),
    responseCard(worst, group.responses, isTied ? "Tied" : "Worst"),
  ];
}

/** Those of its own run. One that was kept for its reward would feign a rise or a fall. */
const fairVisits = (group) => group.visits.filter((each) => each.run === group.run && !each.extreme);

/** Two visits to the prompt. Either can be changed, also to one of another run. */
function earlyAndLate(group) {
  const own = fairVisits(group);
  const other = group.visits.findLast((visit) => visit !== group);
  const means = group.visits.map((visit) => visit.mean);
  const label = ({ run, step, mean, extreme }) =>
    `Step ${number(step)} · mean reward ${number(mean, means)}` +
    (extreme ? ` · kept as ${extreme}` : "") +
    (RUNS.length > 1 ? ` · ${run.name}` : "");
  const idOf = ({ run, step, id }) => `${run.index}.${step}.${id}`;
  const choices = group.visits.map((visit) => [visit, label(visit)]);
  const keys = ["early", "late"];
  const chosen = (own.length > 1 ? [own[0], own.at(-1)] : [group, other]).map(
    (first, side) => group.visits.find((each) => address.keys.has(keys[side], idOf(each))) ?? first,
  );
  const title = ({ run, size }) =>
    RUNS.length > 1 ? [runName(run), size > 1 && " · Median"] : size > 1 && "Median";
  return chosen.map((visit, side) =>
    h(
      ".visit",
      {},
      menu(side ? "Late" : "Early", choices, visit, (to) => change({ [keys[side]]: idOf(to) })),
      responseCard(median(visit), chosen.map(median), title(visit)),
    ),
  );
}
