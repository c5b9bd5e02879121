// The header, the filters, and the sections that follow them.
const CHECKS = REPORT.checks;
const filter = { words: [], outcomes: new Set(), suite: "", model: "", slowest: false };

function header() {
  for (const outcome of OUTCOMES.filter((name) => REPORT.counts[name])) {
    const part = el(`span.${outcome}`, { title: `${count(REPORT.counts[outcome])} ${outcome}` });
    part.style.flexGrow = REPORT.counts[outcome];
    document.getElementById("tally").append(part);
  }
  const distinct = (value) => [...new Set(REPORT.runs.map(value).filter(Boolean))].slice(0, 4).join(", ");
  const tiers = distinct((run) => run.tier), commits = distinct((run) => run.commit?.slice(0, 8));
  const marked = (name, test) => { const own = CHECKS.filter(({ facts }) => test(facts)); return own.length && `${count(own.length)} ${name}`; };
  const about = [
    REPORT.ran_on, tiers && `${tiers} tier`, commits && `commit ${commits}`, REPORT.runs.length && when(REPORT.runs[0].started),
    marked("waived", (facts) => facts.waiver), marked("retried", (facts) => facts.retries?.length),
    REPORT.causes.length && el("a", { href: "#causes" }, "Go to the failures"),
  ];
  document.getElementById("about").append(...about.filter(Boolean).flatMap((part) => [" · ", part]).slice(1));
  const theme = document.getElementById("theme"), { dataset } = document.documentElement;
  theme.hidden = false;
  theme.onclick = () => {
    const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = dark ? "light" : "dark";
  };
}

function filters() {
  const changed = (update) => (event) => { update(event.currentTarget); refresh(); };
  const search = el("input", {
    type: "search", placeholder: "Filter by name or message", "aria-label": "Filter by name or message",
    oninput: changed((input) => (filter.words = input.value.toLowerCase().split(/\s+/).filter(Boolean))),
  });
  const toggles = OUTCOMES.filter((outcome) => REPORT.counts[outcome]).map((outcome) => el(`button.${outcome}`, {
    "aria-pressed": false,
    onclick: changed((button) => {
      if (!filter.outcomes.delete(outcome)) filter.outcomes.add(outcome);
      button.ariaPressed = filter.outcomes.has(outcome);
    }),
  }, `${count(REPORT.counts[outcome])} ${outcome}`));
  const menus = [["suite", (check) => check.suite], ["model", (check) => check.facts.model]].map(([name, value]) => {
    const choices = [...new Set(CHECKS.map(value).filter(Boolean))].sort(natural);
    return choices.length > 1 && el("select", { "aria-label": name, onchange: changed((menu) => (filter[name] = menu.value)) },
      el("option", { value: "" }, `Every ${name}`), choices.map((choice) => el("option", { value: choice }, choice)));
  });
  const slowest = el("button.skipped", { "aria-pressed": false, onclick: changed((button) => (button.ariaPressed = filter.slowest = !filter.slowest)) }, "Slowest first");
  document.getElementById("filters").append(search, ...toggles, ...menus.filter(Boolean), slowest);
}

function matches(check) {
  if (filter.outcomes.size && !filter.outcomes.has(check.outcome)) return false;
  if ((filter.suite && check.suite !== filter.suite) || (filter.model && check.facts.model !== filter.model)) return false;
  return filter.words.every((word) => (check.text ??= `${check.suite} ${check.key} ${check.message} ${check.facts.waiver ?? ""}`.toLowerCase()).includes(word));
}

function causes(checks) {
  const groups = [...groupBy(checks.filter((check) => check.cause !== null), (check) => check.cause)].sort((a, b) => a[0] - b[0]);
  const holder = el("div");
  const more = paged(holder, groups, 20, ([cause, own], n) => {
    return folded(own[0].outcome, [el("h3", REPORT.causes[cause]), el("span.quiet.number", plural(own.length, "check"))], n === 0, () => members(own));
  });
  return groups.length > 0 && [holder, more];
}

function members(checks) {
  const names = el("div.flow.members"), shown = el("div", detail(checks[0]));
  function choose(check, chosen) {
    for (const button of names.children) button.ariaPressed = button === chosen;
    shown.replaceChildren(detail(check));
  }
  const id = checks[0].facts.case, shared = id && checks.length > 1 && checks.every((check) => check.facts.case === id);
  const label = (check) => (shared ? check.name.replace(`[${id}]`, "") : check.name);
  const more = paged(names, checks, 12, (check, n) =>
    el("button", { "aria-pressed": n === 0, onclick: (event) => choose(check, event.currentTarget) }, label(check), badges(check)));
  return el("div.stack", el("div", shared && el("p.quiet", `All on ${id}`), names, more), shown);
}

function list(checks) {
  if (!checks.length) return CHECKS.length > 0 && el("p.quiet", "No check matches these filters.");
  const rows = el("tbody"), ordered = filter.slowest ? [...checks].sort((a, b) => b.seconds - a.seconds) : worstFirst(checks);
  const more = paged(rows, ordered, 50, (check) => el("tr", el("td.narrow", mark(check.outcome)),
    el("td", el("button.link", { onclick: () => openCheck(check) }, check.name), badges(check)),
    el("td.quiet", check.suite), el("td.quiet.number", duration(check.seconds))));
  const absent = REPORT.counts.tests - CHECKS.length;
  const note = `${count(checks.length)} of ${plural(REPORT.counts.tests, "check")}` + (absent ? `; ${count(absent)} are only in summary.json and junit.xml` : "");
  return el("div.card", el("p.quiet", { role: "status" }, note), el("table.list", rows), more);
}

function refresh() {
  const checks = CHECKS.filter(matches);
  fill("causes", causes(checks));
  fill("speed", speeds(checks));
  fill("checks", list(checks));
  fill("timeline", timeline(checks));
}

function followLink() {
  const key = new URLSearchParams(location.hash.slice(1)).get("check");
  const check = CHECKS.find((one) => one.key === key);
  if (check) openCheck(check);
}

for (const check of CHECKS) check.key = `${check.classname}::${check.name}`;
document.querySelector("main").hidden = false;
document.getElementById("drawer").onclose = () => history.replaceState(null, "", location.href.split("#")[0]);
header();
if (CHECKS.length) filters();
fill("grid", grids(CHECKS));
refresh();
fill("skips", REPORT.skips.length > 0 && el("div.card", el("table.list",
  REPORT.skips.map(([reason, times]) => el("tr", el("td.narrow.number", count(times)), el("td", reason))))));
const stale = [...new Set(REPORT.runs.flatMap((run) => run.waiver_notes))];
fill("waivers", stale.length > 0 && el("div.card.scroll", el("table.list", stale.map((note) => el("tr", el("td", note))))));
fill("machines", machines(REPORT.runs));
followLink();
onhashchange = followLink;
