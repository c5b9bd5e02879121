// Every node is built here, from text. Nothing in the page is ever parsed as HTML.
const SVG = "http://www.w3.org/2000/svg";
const SHAPES = new Set(["svg", "line", "rect", "circle", "text", "title"]);

/** `el("p.quiet", {title, onclick}, ...children)`; children that are false, null or "" are dropped. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SHAPES.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (groups.has(name)) groups.get(name).push(item);
    else groups.set(name, [item]);
  }
  return groups;
}

const natural = new Intl.Collator("en", { numeric: true }).compare;
const count = new Intl.NumberFormat("en").format;
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const DATES = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" });
const when = (seconds) => (Math.abs(seconds) < 1e12 ? DATES.format(seconds * 1000) : "an unknown time");
const titled = (title, ...content) => el("div", el("h4", title), content);
const dotted = (parts) => parts.filter(Boolean).join(" · ");
/** A place along a plot. Plots have no view box, so that their labels keep their size at any width. */
const along = (share) => `${100 * share}%`;

function duration(seconds) {
  if (seconds < 59.5) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const whole = Math.round(seconds), minutes = Math.floor(whole / 60);
  return minutes < 60 ? `${minutes} min ${whole % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** Fills `holder` a page at a time, which is what keeps a long report quick. Returns the button for more. */
function paged(holder, items, size, draw) {
  let shown = 0;
  const more = el("button.more", { onclick: next });
  function next() {
    for (const item of items.slice(shown, shown + size)) holder.append(draw(item, shown++));
    more.textContent = `Show ${count(Math.min(size, items.length - shown))} more of ${count(items.length - shown)}`;
    more.hidden = shown >= items.length;
  }
  next();
  return more;
}

/** A `details` element that builds its body only when it is opened. */
function unfolding(selector, summary, open, body) {
  const box = el(`details${selector}`, el("summary", summary));
  box.ontoggle = () => {
    if (box.open && box.children.length === 1) box.append(body());
  };
  box.open = open;
  box.ontoggle();
  return box;
}

/** Replaces the body of a section. One with nothing to show is hidden. */
function fill(id, ...content) {
  const section = document.getElementById(id), body = el("div", content);
  section.lastElementChild.replaceWith(body);
  section.hidden = !body.hasChildNodes();
}

function copyable(command) {
  const text = el("pre", command);
  async function copy(event) {
    const button = event.currentTarget;
    getSelection().selectAllChildren(text);
    // The clipboard's own interface is missing on a page served over plain HTTP.
    const done = await navigator.clipboard?.writeText(command).then(() => true, () => false) || document.execCommand("copy");
    button.textContent = done ? "Copied" : "Press Ctrl+C";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }
  return el("div.repeat", text, el("button", { onclick: copy }, "Copy"));
}
