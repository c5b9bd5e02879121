// All that is known of one check, and the drawer that shows it.
const NOT_REACHED = "not reached";

/** Always relative, so that no path can turn into a scheme or another host. */
const logLink = (path) =>
  el("a", { href: `./${path.toWellFormed().split("/").map(encodeURIComponent).join("/")}`, title: path }, path.split("/").at(-1));
const sourceOf = ({ facts }) => (typeof facts.source === "string" ? facts.source : "");

function bullets(texts) {
  const list = el("ul.bullets");
  return [list, paged(list, texts, 20, (text) => el("li", text))];
}

/** A finding, less what the check's message has said. Where its summary names only some problems, all are listed. */
function findingRow(finding, message) {
  const { gate, outcome, summary, details = [] } = finding;
  const told = outcome !== "passed" && message.includes(summary);
  const hasMore = details.some((text) => !summary.includes(text));
  if (told && !hasMore) return null;
  return el("tr", el("td.narrow", mark(outcome)),
    el("td", el("b", gate), ": ", told ? `all ${count(details.length)}` : summary, hasMore && bullets(details)));
}

function unreachedBy(check) {
  const findings = (check.facts.findings ?? []).filter((finding) => finding.gate === NOT_REACHED);
  const stated = findings.flatMap(({ details, summary }) => (details?.length ? details : [summary]));
  const listed = check.untested.filter((one) => one.kind === NOT_REACHED).map((one) => one.what);
  return [...new Set(stated.length ? stated : listed)];
}

/** An empty list says that the check's numbers failed, and that nothing explains them. */
function suspectList(suspects) {
  if (!suspects) return null;
  if (!suspects.length) return titled("Suspects", el("p.suspects", "This check confirmed no suspect. There may be several faults, one of a kind that is not tried, or no scores to search by."));
  const list = el("ol.bullets.suspects");
  return titled("Suspects", list, paged(list, suspects, 20, ({ sentence, explains }) =>
    el("li", sentence, Number.isFinite(explains) && el("span.badge", `explains ${Math.round(100 * explains)}%`))));
}

/** `link` is the link to the check, which leads its first line. */
function detail(check, link) {
  const { facts } = check, advice = REPORT.causes[check.cause]?.advice;
  const place = dotted([
    check.classname || check.suite,
    placeOf(check),
    facts.emulated?.length && `emulated: ${facts.emulated.join("; ")}`,
    commitOf(RUNS.get(facts.run)),
    facts.revision && `model revision ${String(facts.revision).slice(0, SHORT_COMMIT)}`,
    Number.isFinite(facts.seed) && `seed ${facts.seed}`,
    duration(check.seconds),
  ]);
  const findings = (facts.findings ?? []).filter((finding) => finding.gate !== NOT_REACHED);
  const rowsOf = (own) => own.map((finding) => findingRow(finding, check.message)).filter(Boolean);
  const problems = rowsOf(findings.filter((finding) => finding.outcome !== "passed"));
  const passes = rowsOf(findings.filter((finding) => finding.outcome === "passed"));
  const unreached = unreachedBy(check);
  const headings = [facts.suspects && "suspects", facts.by_layer && "by layer"];
  const terms = termsIn([check.message, advice, place, ...headings, ...findings.map(({ gate, summary }) => `${gate} ${summary}`)].join(" "));
  return el("div.stack.detail",
    el("div", link, el("p.quiet", place), sourceOf(check) && el("p.quiet", `Source of the model: ${sourceOf(check)}`)),
    check.message && el("pre.message", check.message),
    problems.length > 0 && titled("Problems", el("table.list", problems)),
    suspectList(facts.suspects),
    facts.differences?.length > 0 && titled("How the model differs from the reference", el("div.differences", bullets(facts.differences))),
    isRed(check.look) && terms,
    advice && titled("What to do next", el("p.advice", advice)),
    facts.repeat && titled("Run it again", copyable(facts.repeat)),
    facts.waiver && titled("Waiver", el("pre", facts.waiver)),
    unreached.length > 0 && titled("Not reached, and so not tested", bullets(unreached)),
    byLayer(facts.by_layer, facts.suspects?.[0]),
    divergence(facts.divergence),
    passes.length > 0 && titled(isRed(check.look) ? "Other findings" : "Findings", el("table.list", passes)),
    !isRed(check.look) && terms,
    facts.retries?.length > 0 && titled("Earlier attempts", el("div.stack", facts.retries.map((error) => el("pre", error)))),
    check.output && titled("Output", el("pre", check.output)),
    facts.logs?.length > 0 && titled("Logs", el("div.flow", facts.logs.map(logLink))),
    check.cut && el("p.quiet", "The rest of this check is in summary.json and junit.xml; it was left out to keep the page small."));
}

const folded = (look, heading, open, body) => unfolding(`.card.cause.${look}`, [mark(look), heading], open, body);

/** The title and the checks of the drawer that the view asks for. */
function drawerContent() {
  if (view.cell) return checksOfCell(view.cell);
  const check = CHECKS.find((one) => one.key === view.check);
  return check ? [check.facts.case ?? check.suite, [check]] : [view.check, []];
}

function drawDrawer() {
  const drawer = document.getElementById("drawer");
  if (!view.check && !view.cell) {
    drawer.close();
    return;
  }
  const [title, checks] = drawerContent(), holder = el("div");
  const more = paged(holder, worstFirst(checks), 50, (check, n) =>
    folded(check.look, el("h3", check.name, badges(check)), n === 0, () => detail(check, checkLink(check, "Link to this check"))));
  const close = el("button", { onclick: () => go(NO_DRAWER) }, "Close");
  const absent = !checks.length && el("p", "This page has no such check. The link may be from another report.");
  drawer.replaceChildren(el("div.stack", el("div.top", el("h2", title), close), absent, holder, more));
  if (!drawer.open) drawer.showModal();
  drawer.scrollTop = 0;
  close.focus();
}

function startDrawer() {
  const drawer = document.getElementById("drawer");
  drawer.onclick = (event) => {
    if (event.target === drawer) go(NO_DRAWER); // a click beside the drawer
  };
  drawer.oncancel = () => go(NO_DRAWER);
  // Escape may also close it with no `cancel` event, as it does if the reader has not yet touched the page.
  drawer.onclose = () => {
    if (!drawer.open && (view.check || view.cell)) go(NO_DRAWER);
  };
}
