// Prompts and responses, turn by turn.

const STOPS = { length: "cut off", turns: "out of turns", error: "agent failed" };
const FULL_SHADE = 5000; // thousandths of a nat: a chance of 0.7%

const textOf = (turn) => turn.text ?? turn.tokens.join("");

function tokenSpans(turn) {
  return turn.tokens.map((token, at) => {
    const surprisal = turn.surprisals[at];
    const span = document.createElement("span");
    span.textContent = token;
    span.className = token.startsWith("\n") ? "token break" : "token";
    if (surprisal == null) return span;
    span.dataset.logprob = -surprisal / 1000;
    if (surprisal > 0)
      span.style.setProperty("--shade", Math.min(1, surprisal / FULL_SHADE) ** 0.7);
    return span;
  });
}

function explainToken({ target }) {
  if (!target.dataset.logprob) return;
  const logprob = Number(target.dataset.logprob);
  const chance = percent(Math.exp(logprob));
  target.title = `${JSON.stringify(target.textContent)}\nlog-probability ${number(logprob)} (${chance})`;
}

function turnView(turn, isLabelled) {
  const frame = (text) => text && h("span.frame", {}, text);
  const body = turn.tokens ? tokenSpans(turn) : [frame(turn.before), turn.text, frame(turn.after)];
  const role = turn.unseen ? `${turn.role} · not seen by the model` : turn.role;
  return h(
    turn.role === "assistant" ? ".turn" : ".turn.given",
    {},
    isLabelled && role && h(".role", {}, role),
    h(".text", { dir: "auto", onpointerover: explainToken }, body),
  );
}

function responseCard(response, label) {
  const fact = (name, value) => h("span", {}, `${name} `, h("b", {}, value));
  const { reward, advantage, logprob, stop } = response;
  return h(
    "article.card.response",
    {},
    h(
      "header",
      {},
      label && h("span.label", {}, label),
      reward == null ? h("span.badge", {}, "no reward") : fact("reward", number(reward)),
      advantage != null &&
        fact(response.by_token ? "mean advantage" : "advantage", signed(advantage)),
      stop !== "stop" && h("span.badge", {}, STOPS[stop] ?? stop),
    ),
    response.error && h("p.alarm.text", {}, response.error),
    h(
      ".turns",
      {},
      response.turns.map((turn) => turnView(turn, response.episode)),
    ),
    h(
      "footer",
      {},
      h("span", {}, count(response.length, "token")),
      logprob != null && fact("mean log-probability", number(logprob)),
      Object.entries(response.extras ?? {}).map(([name, value]) => fact(name, number(value))),
      h("span.id", {}, response.id),
    ),
  );
}

function shadeKey() {
  const step = (logprob) =>
    h("span.token", { style: `--shade: ${(-logprob / 5) ** 0.7}` }, number(logprob));
  return h(
    "span.shades",
    {},
    "log-probability",
    h("span.steps", {}, [0, -1, -2, -3, -5].map(step)),
  );
}

const isShaded = (group) => group.responses.some((r) => r.turns.some((turn) => turn.tokens));
const scored = (group) => group.responses.filter((response) => response.reward != null);
/** Responses are in order of reward. */
const median = (group) => scored(group)[scored(group).length >> 1] ?? group.responses[0];
const gist = (group) =>
  textOf(group.prompt.findLast((turn) => turn.role === "user") ?? group.prompt.at(-1));
