// The address, #view?key=value, holds all that the reader has chosen, and views are drawn from it.
// An entry of the history also holds how far the page, and the list of groups, were scrolled.

const address = { hash: "", view: "", keys: new URLSearchParams(), onchange: null };

/** A key may have a list of values. One without a value is left out. */
function linkTo(view, changes, from = "") {
  const keys = new URLSearchParams(from);
  for (const [key, values] of Object.entries(changes)) {
    keys.delete(key);
    for (const value of [values].flat()) if (value != null && value !== "") keys.append(key, value);
  }
  return `#${view}${`?${keys}`.replace(/\?$/, "")}`;
}

const linkWith = (changes) => linkTo(address.view, changes, address.keys);

/** Without `scroll` the page stays where it is. */
function go(hash, { replace = false, scroll } = {}) {
  const isNew = !replace && hash !== address.hash;
  if (isNew) remember();
  enter(hash, { page: scroll });
  if (isNew) history.pushState(scrolled(), "", hash);
  else remember();
}

const change = (changes, replace) => go(linkWith(changes), { replace });

function enter(hash, { page, list }) {
  const [, view, keys] = hash.match(/^#?([^?]*)\??(.*)/s);
  Object.assign(address, { hash, view, keys: new URLSearchParams(keys) });
  address.onchange();
  if (page != null) scrollTo(0, page);
  if (list != null) document.querySelector(".groups")?.scrollTo(0, list);
}

const scrolled = () => ({ page: scrollY, list: document.querySelector(".groups")?.scrollTop });
const remember = () => history.replaceState(scrolled(), "", address.hash || location.href);

function followAddress(onchange) {
  address.onchange = onchange;
  history.scrollRestoration = "manual"; // the browser's own would scroll before the view is there
  let timer;
  const restore = () => {
    clearTimeout(timer);
    enter(location.hash, history.state ?? { page: 0 });
  };
  const onscroll = () => {
    clearTimeout(timer);
    timer = setTimeout(remember, 100); // browsers limit how often
  };
  addEventListener("popstate", restore);
  addEventListener("scroll", onscroll, true);
  addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    const hash = link.getAttribute("href");
    const isSameView = hash.split("?")[0] === `#${address.view}`;
    go(hash, { scroll: isSameView ? null : Number(link.dataset.scroll ?? 0) });
  });
  restore();
}
