// The runs' configs. A value that is not the first run's is marked.

const KEYS = [...new Set(RUNS.flatMap((run) => Object.keys(run.settings)))];
const differs = (key) =>
  key !== "output_dir" && new Set(RUNS.map((run) => run.settings[key])).size > 1;
const MOST_DIFFERENCES = 8; // in the overview

function settingsTable(keys) {
  const value = (run, key) =>
    h(
      differs(key) && run.settings[key] !== RUNS[0].settings[key] ? "code.differs" : "code",
      {},
      run.settings[key] ?? "–",
    );
  const rows = keys.map((key) => [h("code", {}, key), ...RUNS.map((run) => value(run, key))]);
  return table(["Key", ...RUNS.map(runName)], rows);
}

function differences() {
  // A key that only some runs have says less than one that they set differently.
  const valuesOf = (key) => new Set(RUNS.flatMap((run) => run.settings[key] ?? [])).size;
  const keys = KEYS.filter(differs).sort((a, b) => (valuesOf(b) > 1) - (valuesOf(a) > 1));
  const more = keys.length - MOST_DIFFERENCES;
  return section(
    "Where the configs differ",
    keys.length
      ? settingsTable(keys.slice(0, MOST_DIFFERENCES))
      : h("p.note", {}, "Nowhere, but for output_dir."),
    more > 0 && h("p.note", {}, h("a", { href: "#config" }, `${count(more, "more key")}`)),
  );
}

function settings() {
  const [box, holder] = [searchBox("Find a key or value"), h("")];
  const update = () => {
    const query = box.read().toLowerCase();
    const has = (text) => text?.toLowerCase().includes(query);
    const keys = KEYS.filter((key) => has(key) || RUNS.some((run) => has(run.settings[key])));
    fill(holder, settingsTable(keys.sort((a, b) => differs(b) - differs(a))));
  };
  return Object.assign(h("main", {}, h(".toolbar", {}, box), holder), { update });
}
