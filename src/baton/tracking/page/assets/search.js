// Finding responses, and marking what was found.

const FILTERS = [
  [null, "All responses"],
  [(response) => response.stop === "length" || response.stop === "turns", "Cut off"],
  [(response) => response.reward == null || response.error || response.stop === "error", "Failed"],
];

/** A function from a group to its responses that match, or null if all would. */
function matcher(query, filter) {
  if (!query && !filter) return null;
  const pattern = patternOf(query, "iu");
  const has = (turns) => turns.some((turn) => pattern.test((turn.joined ??= textOf(turn))));
  return (group) => {
    const isInPrompt = has(group.prompt);
    return group.responses.filter(
      (r) => (!filter || filter(r)) && (isInPrompt || has(r.turns) || pattern.test(r.error ?? "")),
    );
  };
}

const patternOf = (query, flags) =>
  new RegExp(query.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), flags);

/** A match may span tokens, so it is marked as a range and not by an element. */
function highlight(container, query) {
  const ranges = [];
  for (const text of query ? container.querySelectorAll(".text") : []) {
    const walker = document.createTreeWalker(text, NodeFilter.SHOW_TEXT);
    let [node, passed] = [walker.nextNode(), 0];
    const placeOf = (offset) => {
      while (offset > passed + node.length)
        [passed, node] = [passed + node.length, walker.nextNode()];
      return [node, offset - passed];
    };
    for (const match of text.textContent.matchAll(patternOf(query, "giu"))) {
      const range = new Range();
      range.setStart(...placeOf(match.index));
      range.setEnd(...placeOf(match.index + match[0].length));
      ranges.push(range);
    }
  }
  CSS.highlights?.set(
    "match",
    ranges.reduce((all, range) => all.add(range), new Highlight()),
  );
}
