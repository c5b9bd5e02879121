// All that is known of one check, and the drawer that shows it.
function badges({ facts }) {
  const names = [facts.waiver && "waived", facts.retries?.length && "retried", facts.resumed && "resumed", facts.reused && "reused"];
  return names.filter(Boolean).map((name) => el("span.badge", name));
}

/** Always relative, so that no path can turn into a scheme or another host. */
const logLink = (path) =>
  el("a", { href: `./${path.toWellFormed().split("/").map(encodeURIComponent).join("/")}`, title: path }, path.split("/").at(-1));

function detail(check) {
  const { facts } = check;
  const place = [
    check.classname || check.suite,
    facts.device && `${facts.backend} on ${facts.device}`,
    facts.emulated?.length && `emulated: ${facts.emulated.join("; ")}`,
    facts.revision && `revision ${String(facts.revision).slice(0, 12)}`,
    Number.isFinite(facts.seed) && `seed ${facts.seed}`,
    duration(check.seconds),
  ];
  const findings = (facts.findings ?? []).filter((finding) => finding.outcome === "passed" || !check.message.includes(finding.summary));
  const gates = findings.map((finding) => el("tr", el("td.narrow", mark(finding.outcome)), el("th.narrow", finding.gate), el("td", finding.summary)));
  return el("div.stack.detail",
    el("p.quiet", place.filter(Boolean).join(" · ")),
    check.message && el("pre.message", check.message),
    facts.waiver && titled("Waiver", el("pre", facts.waiver)),
    divergence(facts.divergence),
    facts.repeat && titled("Repeat", copyable(facts.repeat)),
    gates.length > 0 && titled(isRed(check.outcome) ? "Other gates" : "Gates", el("table.list", gates)),
    facts.retries?.length > 0 && titled("Earlier attempts", el("div.stack", facts.retries.map((error) => el("pre", error)))),
    check.output && titled("Output", el("pre", check.output)),
    facts.logs?.length > 0 && titled("Logs", el("div.flow", facts.logs.map(logLink))),
    check.cut && el("p.quiet", "The rest of this check is in summary.json and junit.xml; it was left out to keep the page small."));
}

/** A row that builds its body only when it is opened. */
function folded(outcome, heading, open, body) {
  const box = el(`details.card.cause.${outcome}`, el("summary", mark(outcome), heading));
  const build = () => box.open && box.children.length === 1 && box.append(body());
  box.ontoggle = build;
  box.open = open;
  build();
  return box;
}

function openDrawer(title, checks) {
  const drawer = document.getElementById("drawer"), holder = el("div");
  const more = paged(holder, worstFirst(checks), 50, (check, n) =>
    folded(check.outcome, el("h3", check.name, badges(check)), n === 0, () => detail(check)));
  const close = el("button", { onclick: () => drawer.close() }, "Close");
  drawer.replaceChildren(el("div.stack", el("div.top", el("h2", title), close), holder, more));
  drawer.onclick = (event) => event.target === drawer && drawer.close();
  if (!drawer.open) drawer.showModal();
}

/** Its address names the check, so a link can be sent to a colleague. */
function openCheck(check) {
  openDrawer(check.facts.case ?? check.suite, [check]);
  history.replaceState(null, "", `#check=${encodeURIComponent(check.key)}`);
}
