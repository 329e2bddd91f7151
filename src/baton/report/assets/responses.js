// Prompts and responses, turn by turn.

const STOPS = { length: "cut off", turns: "out of turns", error: "agent failed" };
const FULL_SHADE = 5000; // thousandths of a nat: a chance of 0.7%
const OMISSION = /\n\[… the report leaves out [\d,]+ \w+ …\]\n/; // responses.py writes it

const textOf = (turn) => turn.text ?? turn.tokens.join("");
const errorOf = (response) => (response.errorTurn ??= { text: response.error ?? "" });

/** A special token, or the note on what the page leaves out. Neither is a word of the speaker. */
const isMarker = (piece, run) => run.special.has(piece) || OMISSION.test(piece);

/** A turn's tokens, or else its text cut around its markers. */
function piecesOf(turn, run) {
  if (turn.tokens) return turn.tokens;
  const longestFirst = () => [...run.special].sort((a, b) => b.length - a.length).map(literal);
  run.markers ??= new RegExp(`(${[OMISSION.source, ...longestFirst()].join("|")})`);
  return turn.text.split(run.markers);
}

/** All that a search looks at. */
function saidView(turn, run) {
  const pieces = piecesOf(turn, run).map((piece, at) => {
    const span = turn.tokens ? tokenView(piece, turn.surprisals[at]) : h("span", {}, piece);
    if (isMarker(piece, run)) span.classList.add("marker");
    return span;
  });
  return Object.assign(h("span.said", {}, pieces), { turn, run });
}

function tokenView(token, surprisal) {
  const span = document.createElement("span");
  span.textContent = token;
  span.className = token.startsWith("\n") ? "token break" : "token";
  if (surprisal == null) return span;
  span.dataset.logprob = -surprisal / 1000;
  if (surprisal > 0) span.style.setProperty("--shade", Math.min(1, surprisal / FULL_SHADE) ** 0.7);
  return span;
}

function explainToken({ target }) {
  if (!target.dataset.logprob) return;
  const logprob = Number(target.dataset.logprob);
  const value = logprob
    ? `${rounded(logprob, MOST_DIGITS)} (${rounded(100 * Math.exp(logprob), 3)}%)`
    : "above −0.001 (over 99.9%)";
  target.title = `${JSON.stringify(target.textContent)}\nlog-probability ${value}`;
}

function imageView([digest, width, height], run) {
  const size = `${width} × ${height}`;
  const title = `Image of ${size} pixels, ${digest}`;
  if (!Object.hasOwn(run.thumbnails, digest)) return h("span.absent", { title }, size);
  return h("img", { src: `data:image/jpeg;base64,${run.thumbnails[digest]}`, alt: title, title });
}

function imagesView({ images }, run) {
  const views = images?.map((image) => imageView(image, run));
  return views && h(".images", {}, views);
}

function turnView(turn, run, isLabelled) {
  const frame = (text) => text && h("span.frame", {}, text);
  const body = [frame(turn.before), saidView(turn, run), frame(turn.after)];
  const isPutIn = turn.given && turn.role === "assistant";
  const aside = turn.unseen ? "not seen by the model" : isPutIn && "given to the model";
  return h(
    turn.given ? ".turn.given" : ".turn",
    {},
    isLabelled && turn.role && h(".role", {}, turn.role, aside && ` · ${aside}`),
    imagesView(turn, run),
    h(".text", { dir: "auto", onpointerover: explainToken }, body),
  );
}

/** Its numbers are told apart from those of its `peers`. */
function responseCard(response, peers, label) {
  const fact = (name, read, format = number) =>
    read(response) != null &&
    h("span", {}, `${name} `, h("b", {}, format(read(response), peers.map(read))));
  const extra = (name) => fact(name, (each) => each.extras?.[name]) || h("span", {}, `${name} –`);
  const { stop, group } = response;
  return h(
    "article.card.response",
    {},
    h(
      "header",
      {},
      label && h("span.label", {}, label),
      fact("reward", (each) => each.reward) || h("span.badge", {}, "no reward"),
      fact(response.by_token ? "mean advantage" : "advantage", (each) => each.advantage, signed),
      stop !== "stop" && h("span.badge", {}, STOPS[stop] ?? stop),
    ),
    response.error && h("p.alarm.text", {}, saidView(errorOf(response), group.run)),
    h(
      ".turns",
      {},
      response.turns.map((turn) => turnView(turn, group.run, response.episode)),
    ),
    h(
      "footer",
      {},
      h("span", {}, count(response.length, "token")),
      fact("mean log-probability", (each) => each.logprob),
      Object.keys(response.extras ?? {}).map(extra),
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
