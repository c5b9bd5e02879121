// What the reader has chosen. The filters and the open drawer are in the address, so links, Back and a reload all work.
const NO_FILTERS = { q: "", outcome: "", suite: "", model: "", order: "" };
const NO_DRAWER = { check: "", cell: "" };
const THEME_KEY = "enginegate.theme";
/** Links spell it out, because in a frame with inline content a bare fragment would lead to the page around it. */
const PAGE = location.href.split("#")[0];

function parametersIn(address) {
  return new URLSearchParams(address.slice(address.indexOf("#") + 1));
}

function addressOf(choices) {
  const chosen = Object.entries(choices).filter(([, value]) => value);
  return chosen.length ? `${PAGE}#${new URLSearchParams(chosen)}` : PAGE;
}

function viewInAddress() {
  const parameters = parametersIn(location.hash);
  const names = Object.keys({ ...NO_FILTERS, ...NO_DRAWER });
  return Object.fromEntries(names.map((name) => [name, parameters.get(name) ?? ""]));
}

let view = viewInAddress();
/** The theme joins the address only where the browser refuses to store it. Back does not undo it. */
let themeInAddress = parametersIn(location.hash).get("theme");

const currentAddress = () => addressOf({ ...view, theme: themeInAddress });
const amendAddress = () => history.replaceState(null, "", currentAddress());

/** Shows the view with these changes. Back undoes them, unless they only amend the last step, as typing does. */
function go(changes, { amend = false } = {}) {
  view = { ...view, ...changes };
  if (amend) amendAddress();
  else history.pushState(null, "", currentAddress());
  draw();
}

/** A link that opens the drawer. Its address has no filters, so it can be sent to a colleague as it is. */
const drawerLink = (selector, target, ...content) => el(selector, { href: addressOf(target) }, content);
const checkLink = (check, ...content) => drawerLink("a.link", { check: check.key }, content.length ? content : check.name);

/** Follows a link within the page, and keeps the filters, which the browser would drop. */
function followLink(event) {
  const link = event.target.closest("a"), address = link?.getAttribute("href");
  if (!address || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  if (address.startsWith(`${PAGE}#`)) {
    event.preventDefault();
    const opened = { ...NO_DRAWER, ...Object.fromEntries(parametersIn(address)) };
    go(opened, { amend: opened.check === view.check && opened.cell === view.cell });
  } else if (address.startsWith("#")) {
    event.preventDefault();
    go(link.closest("header") ? NO_FILTERS : {}); // the header counts everything, so its links show everything
    document.querySelector(address).scrollIntoView();
  }
}

/** A sandboxed frame, or a strict setting, refuses storage with an error. */
function storedTheme() {
  try {
    return localStorage.getItem(THEME_KEY);
  } catch {
    return null;
  }
}

function keepTheme(theme) {
  try {
    localStorage.setItem(THEME_KEY, theme);
    themeInAddress = null;
  } catch {
    themeInAddress = theme;
  }
  amendAddress();
}

function startTheme() {
  const { dataset } = document.documentElement, button = document.getElementById("theme");
  const chosen = themeInAddress ?? storedTheme();
  if (chosen) dataset.theme = chosen;
  button.hidden = false;
  button.onclick = () => {
    const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = dark ? "light" : "dark";
    keepTheme(dataset.theme);
  };
}

function startHistory() {
  document.addEventListener("click", followLink);
  addEventListener("popstate", () => {
    view = viewInAddress();
    if (themeInAddress) amendAddress();
    draw();
  });
}
