// Finding responses, and marking what was found. Both go by `matchesIn`, so they cannot disagree.

const FILTERS = {
  "": { title: "All responses", passes: () => true },
  "cut-off": { title: "Cut off", passes: ({ stop }) => stop === "length" || stop === "turns" },
  failed: { title: "Failed", passes: (r) => r.reward == null || r.error || r.stop === "error" },
};

/** Case, the kind of white space and how an accent is encoded make no difference. */
function patternOf(query) {
  const spellings = new Set([query, query.normalize("NFC"), query.normalize("NFD")]);
  const source = [...spellings].map((each) => literal(each).replace(/\s+/g, "\\s+")).join("|");
  return query ? new RegExp(source, "giu") : null;
}

/** Starts and ends in the turn's text. A marker matches only whole: "end" is not in <|im_end|>. */
function* matchesIn(turn, run, pattern) {
  for (const match of (turn.joined ??= textOf(turn)).matchAll(pattern)) {
    const ends = [match.index, match.index + match[0].length];
    turn.inMarkers ??= insideMarkers(turn, run);
    if (!ends.some((end) => turn.inMarkers.has(end))) yield ends;
  }
}

function insideMarkers(turn, run) {
  const inside = new Set();
  let start = 0;
  for (const piece of piecesOf(turn, run)) {
    if (isMarker(piece, run)) for (let at = 1; at < piece.length; at++) inside.add(start + at);
    start += piece.length;
  }
  return inside;
}

/** The groups that have a match, each with its responses that do. A prompt's counts for all. */
function search(groups, pattern, filter) {
  const found = new Map();
  let byPrompt = 0;
  for (const group of groups) {
    const has = (turn) => !matchesIn(turn, group.run, pattern).next().done;
    const passing = group.responses.filter(filter.passes);
    const own = passing.filter((r) => !pattern || r.turns.some(has) || has(errorOf(r)));
    const all = pattern && group.prompt.some(has) ? passing : own;
    byPrompt += all.length - own.length;
    if (all.length) found.set(group, all);
  }
  return Object.assign(found, { byPrompt });
}

/** A match may span tokens, so it is marked as a range and not by an element. */
function highlight(container, pattern) {
  if (!CSS.highlights) return;
  const marked = new Highlight();
  for (const said of pattern ? container.querySelectorAll(".said") : []) {
    const walker = document.createTreeWalker(said, NodeFilter.SHOW_TEXT);
    let [node, passed] = [walker.nextNode(), 0];
    const placeOf = (offset) => {
      while (offset > passed + node.length)
        [passed, node] = [passed + node.length, walker.nextNode()];
      return [node, offset - passed];
    };
    for (const [start, end] of matchesIn(said.turn, said.run, pattern)) {
      const range = new Range();
      range.setStart(...placeOf(start));
      range.setEnd(...placeOf(end));
      marked.add(range);
    }
  }
  CSS.highlights.set("match", marked);
}
