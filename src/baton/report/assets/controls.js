// Controls. Each tells its owner what was chosen, and is set again from the address.

/** `choices` are pairs of a value and its label. */
function segments(label, choices, chosen, choose) {
  const button = ([value, text]) =>
    h("button", { "aria-pressed": `${value === chosen}`, onclick: () => choose(value) }, text);
  return h(".segments", { role: "group", "aria-label": label }, choices.map(button));
}

function menu(label, choices, chosen, choose) {
  const onchange = (event) => choose(choices[event.target.selectedIndex][0]);
  const options = choices.map(([value, text]) => h("option", { selected: value === chosen }, text));
  return h("select", { "aria-label": label, onchange }, options);
}

/** One drag is one entry of the history: `slide` hears whether it goes on with the last. */
function slider(label, slide) {
  let isHeld = false;
  const oninput = ({ target }) => {
    slide(Number(target.value), isHeld);
    isHeld = true;
  };
  const onchange = () => (isHeld = false);
  return h("input", { type: "range", min: 0, "aria-label": label, oninput, onchange });
}

/** Its text is the address's `q`. Each query is one entry of the history, however it is typed. */
function searchBox(label, changes = {}) {
  let [timer, last] = [null, null];
  const search = () => {
    clearTimeout(timer);
    const [old, q] = [address.keys.get("q") ?? "", box.value];
    if (q === old || !box.offsetParent) return;
    const goesOn = last?.hash === address.hash && (last.isErasing || q.startsWith(old));
    change({ q, ...changes }, goesOn);
    last = { hash: address.hash, isErasing: old.startsWith(q) };
  };
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(search, 120);
  };
  const onchange = () => {
    search();
    last = null;
  };
  const named = { placeholder: label, "aria-label": label };
  const box = h("input", { type: "search", autocomplete: "off", ...named, oninput, onchange });
  box.read = () => {
    const q = address.keys.get("q") ?? "";
    if (box.value !== q) box.value = q; // else an input method may be composing
    return q;
  };
  return box;
}

/** It is open while the address has `key`. */
function disclosure(selector, key, title, ...children) {
  const onclick = (event) => {
    event.preventDefault();
    change({ [key]: details.open ? null : 1 }, true);
  };
  const open = address.keys.has(key);
  const details = h(selector, { open }, h("summary", { onclick }, title), children);
  return details;
}

/** Drawing replaces controls, so the focus passes to the one that takes its place. */
function keepingFocus(container, draw) {
  const controls = () => [...container.querySelectorAll("a, button, select, summary")];
  const old = document.activeElement;
  const name = (control) => control.ariaLabel ?? control.textContent;
  const place = controls().indexOf(old);
  draw();
  if (place < 0 || old.isConnected) return;
  const alike = controls().filter((control) => name(control) === name(old));
  (alike.length === 1 ? alike[0] : controls()[place])?.focus({ preventScroll: true });
}
