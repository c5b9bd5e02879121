// When each check ran: a row for each suite of each run, or for each of its lanes.

/** The keyboard passes over it, since the list has the same link and there may be thousands. */
function barLink(check, bar) {
  const link = document.createElementNS(SVG, "a");
  link.setAttribute("href", addressOf({ check: check.key }));
  link.setAttribute("tabindex", -1);
  link.append(bar);
  return link;
}

function timeline(checks) {
  const timed = checks.filter((check) => check.facts.started > 0);
  if (!timed.length) return null;
  const lanes = [...groupBy(timed, (check) => `${check.facts.run} ${check.facts.lane ?? check.suite} ${Boolean(check.facts.resumed)}`).values()].map((own) => ({
    own,
    start: own.reduce((first, check) => Math.min(first, check.facts.started), Infinity),
    end: own.reduce((last, check) => Math.max(last, check.facts.started + check.seconds), 0),
  })).sort((a, b) => a.start - b.start);
  // Time in which nothing ran is left out, or a report of two nights' runs would be all gap.
  let idle = 0, reached = lanes[0].start;
  for (const lane of lanes) {
    idle += Math.max(0, lane.start - reached);
    reached = Math.max(reached, lane.end);
    lane.origin = lanes[0].start + idle;
  }
  const span = Math.max(reached - lanes[0].start - idle, 0.001), holder = el("div.lanes");
  const more = paged(holder, lanes, 40, ({ own, start, end, origin }) => {
    const shard = RUNS.get(own[0].facts.run)?.shard, row = new DocumentFragment();
    // Red bars come last, so that no neighbour covers them.
    const bars = [...own].sort((a, b) => isRed(a.outcome) - isRed(b.outcome)).map((check) =>
      barLink(check, el(`rect.${check.look}`, {
        x: (1000 * (check.facts.started - origin)) / span, width: Math.max((1000 * check.seconds) / span, isRed(check.outcome) ? 2 : 0.5), height: 1,
        onpointerenter: ({ target }) => target.replaceChildren(el("title", `${check.name}: ${wordFor(check.look)}, ${duration(check.seconds)}`)),
      })));
    row.append(el("span", { title: when(start) }, own[0].facts.lane ? `lane ${own[0].facts.lane}` : own[0].suite, shard && ` ${shard.join("/")}`, own[0].facts.resumed && " (before resuming)"),
      el("svg", { viewBox: "0 0 1000 1", preserveAspectRatio: "none", role: "img", "aria-label": tallyOf(own) }, bars),
      el("span.quiet.number", duration(end - start)));
    return row;
  });
  const note = `${duration(span)} from ${when(lanes[0].start)}${idle >= 60 ? `, leaving out ${duration(idle)} between runs` : ""}`;
  return el("div.card.stack", holder, el("p.quiet", note), more);
}
