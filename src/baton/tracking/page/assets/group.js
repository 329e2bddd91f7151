// One prompt with its responses.

function groupView(group, state, refresh) {
  const views = [
    scored(group).length > 1 && ["ends", "Best and worst"],
    ["all", group.size > 1 ? `All ${number(group.responses.length)}` : "Response"],
    group.visits.length > 1 && ["visits", "Early and late"],
    state.matches && ["matches", "Matches"],
  ].filter(Boolean);
  const view = views.some(([name]) => name === state.view) ? state.view : views[0][0];
  const choose = (chosen) => {
    state.view = chosen;
    refresh();
  };
  const cards = {
    ends: () => ends(group),
    all: () => group.responses.map((response) => responseCard(response)),
    visits: () => earlyAndLate(group),
    matches: () => state.matches(group).map((response) => responseCard(response)),
  }[view]();
  const lost = group.size - group.responses.length;
  return [
    promptCard(group),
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

function promptCard(group) {
  const facts = [
    `step ${number(group.step)}`,
    `group ${group.id}`,
    `mean reward ${number(group.mean)}`,
  ];
  return h(
    "article.card.prompt",
    {},
    h(
      "header",
      {},
      h("span.label", {}, "Prompt"),
      facts.map((fact) => h("span", {}, fact)),
    ),
    h(
      ".turns",
      {},
      group.prompt.map((turn) => turnView(turn, true)),
    ),
    group.templated &&
      h("details", {}, h("summary", {}, "As the model saw it"), h(".text", {}, group.templated)),
  );
}

function ends(group) {
  const [best, worst] = [scored(group)[0], scored(group).at(-1)];
  const isTied = best.reward === worst.reward;
  return [
    responseCard(best, isTied ? "Tied" : "Best"),
    responseCard(worst, isTied ? "Tied" : "Worst"),
  ];
}

/** Two visits to the prompt. Either can be changed, also to one of another run. */
function earlyAndLate(group) {
  const own = group.visits.filter((visit) => visit.run === group.run);
  const other = group.visits.findLast((visit) => visit !== group);
  const label = ({ run, step, mean }) =>
    `${RUNS.length > 1 ? `${run.name} · ` : ""}Step ${number(step)} · mean reward ${number(mean)}`;
  const choices = group.visits.map((visit) => [visit, label(visit)]);
  return (own.length > 1 ? [own[0], own.at(-1)] : [group, other]).map((first, side) => {
    const card = h("");
    const show = (visit) => fill(card, responseCard(median(visit), visit.size > 1 && "Median"));
    return h(".visit", {}, menu(side ? "Late" : "Early", choices, first, show), show(first));
  });
}
