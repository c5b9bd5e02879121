// The evidence by layer: a row of bars for each kind of block, all on the same axes.
const LAYER_PLOT = { top: 20, rows: 6, ticks: 8, widestBar: 0.04, widestColumn: 0.08 };
const BLOCK_NAMES = new Map([["attention", "Attention"], ["mlp", "MLP"]]);
const LARGEST_SHARE = 100;

/** For each measure: its words, the height of a row, and its axis for values up to `most`. `scale` is 0 at the foot and 1 at the top. */
const MEASURES = new Map([
  ["limit", {
    unit: "change as a share of its limit",
    guide: "Each bar says how much stronger or weaker a block's output seems to be than the reference's, as a share of that block's limit. "
      + "Above +1 it is too strong, and below \u22121 too weak. Long bars are compressed, so that the limits stay apart.",
    height: 96,
    limits: [1, -1],
    format: (value) => `${value < 0 ? "\u2212" : "+"}${Math.abs(value)}`,
    axis(most) {
      const end = Math.min(LARGEST_SHARE, Math.max(2, Math.ceil(most)));
      return { low: -end, high: end, scale: (value) => (1 + Math.asinh(value) / Math.asinh(end)) / 2 };
    },
  }],
  ["score", {
    unit: "score in standard errors",
    guide: "Each bar says how strongly the engine's error points at a block. There is no limit. "
      + "A defect often raises the bars of the blocks near it too, so start with the tallest.",
    height: 72,
    limits: [],
    format: String,
    axis(most) {
      const end = Math.min(99999, Math.max(5, Math.ceil(most)));
      return { low: 0, high: end, scale: (value) => value / end };
    },
  }],
]);

const isBeyond = (value, measure) => measure.limits.length > 0 && Math.abs(value) > 1;
const figureOf = (value, measure) => (value === null ? "not measured" : measure.format(Number(value.toFixed(2))));

/** A number, or null for a block that was not measured. A report writes a number that is not finite as a text. */
function layerValue(value) {
  if (value === null || value === "NaN") return null;
  if (typeof value === "number" || value === "Infinity" || value === "-Infinity") return Number(value);
  throw new TypeError("not a number");
}

function byLayer(data, suspect) {
  if (!data) return null;
  if (data.version > 1) return el("p.quiet", "This check's plot by layer is from a later release. Upgrade enginegate to see it.");
  try {
    return layerSection(data, suspect);
  } catch {
    return el("p.quiet", "This check's plot by layer could not be read.");
  }
}

function layerSection(data, suspect) {
  const measure = MEASURES.get(data.measure);
  if (data.version !== 1 || !measure) throw new TypeError("not a known format");
  const series = Object.entries(data.blocks)
    .map(([block, values]) => ({ block, name: BLOCK_NAMES.get(block) ?? block, values: values.map(layerValue) }))
    .filter(({ values }) => values.some((value) => value !== null));
  if (!series.length) return null;
  const layers = Math.max(...series.map(({ values }) => values.length)), all = series.flatMap(({ values }) => values);
  const axis = measure.axis(Math.max(...all.map(Math.abs)));
  const marked = Number.isInteger(suspect?.layer) && suspect.layer >= 0 && suspect.layer < layers ? suspect : null;
  const rows = el("div");
  const more = paged(rows, series, LAYER_PLOT.rows, (one) => layerRow(one, layers, measure, axis, marked));
  const legend = el("div.flow.legend",
    measure.limits.length > 0 && el("span.limit", "limit"),
    all.some((value) => isBeyond(value, measure)) && el("span.beyond", "beyond its limit"),
    marked && el("span.suspected", "the first suspect's layer"),
    all.includes(null) && el("span.unmeasured", "not measured"));
  return titled("The evidence by layer", el("div.by-layer", el("p.guide", measure.guide), rows, more, legend,
    unfolding(".aside", "The same as a table", false, () => layerTable(series, layers, measure))));
}

/** What a row shows, for a reader who cannot see it. */
function rowInWords({ name, values }, measure) {
  const measured = values.filter((value) => value !== null);
  const largest = measured.reduce((a, b) => (Math.abs(b) > Math.abs(a) ? b : a));
  const words = `${name}: the largest is ${figureOf(largest, measure)}, in layer ${values.indexOf(largest)}`;
  if (!measure.limits.length) return words;
  return `${words}; ${measured.filter((value) => isBeyond(value, measure)).length} of ${plural(measured.length, "layer")} beyond the limit`;
}

function layerRow(series, layers, measure, { low, high, scale }, suspect) {
  const { height } = measure, top = suspect?.block === series.block ? LAYER_PLOT.top : 8, floor = top + height, step = 1 / layers;
  const y = (value) => floor - height * scale(Math.min(high, Math.max(low, value)));
  const middle = (layer) => step * (layer + 0.5);
  const span = (layer, width) => ({ x: along(middle(layer) - width / 2), width: along(width) });
  const column = (kind, layer, title) => el(`rect.${kind}`, { ...span(layer, Math.min(step, LAYER_PLOT.widestColumn)), y: top, height }, title);
  const svg = el("svg.plot", { height: floor + 22, role: "img", "aria-label": rowInWords(series, measure) });
  if (suspect) svg.append(column("suspected", suspect.layer));
  if (suspect?.block === series.block) svg.append(callout(middle(suspect.layer), top - 6, `suspect: layer ${suspect.layer}`));
  for (const level of new Set([low, 0, high])) svg.append(el("line.rule", { x1: 0, x2: "100%", y1: y(level), y2: y(level) }));
  for (const level of [low, ...measure.limits, high]) {
    svg.append(el("text", { x: -6, y: y(level) + 4, "text-anchor": "end" }, measure.format(level)));
  }
  const width = Math.min(0.7 * step, LAYER_PLOT.widestBar);
  series.values.forEach((value, layer) => {
    if (value !== null) {
      const box = { ...span(layer, width), y: Math.min(y(0), y(value)), height: Math.max(1, Math.abs(y(value) - y(0))) };
      svg.append(el(isBeyond(value, measure) ? "rect.bar.beyond" : "rect.bar", box));
    }
    svg.append(column(value === null ? "unmeasured" : "hover", layer, el("title", `layer ${layer}: ${figureOf(value, measure)}`)));
  });
  for (const level of measure.limits) svg.append(el("line.limit", { x1: 0, x2: "100%", y1: y(level), y2: y(level) }));
  svg.append(el("text", { x: -14, y: floor + 18, "text-anchor": "end" }, "layer"));
  for (let layer = 0; layer < layers; layer += tickStep(layers)) {
    svg.append(el("text", { x: along(middle(layer)), y: floor + 18, "text-anchor": "middle" }, String(layer)));
  }
  return el("figure.layers", el("figcaption.small", el("b", series.name), el("span.quiet", `: ${measure.unit}`)), svg);
}

/** A label above a place. Near either end it runs inwards, so that a phone does not cut it off. */
function callout(share, y, text) {
  const anchor = ["start", "middle", "middle", "end"][Math.floor(4 * share)];
  return el("text.callout", { x: along(share), y, "text-anchor": anchor }, text);
}

/** A round distance between the labelled layers. */
function tickStep(layers) {
  const least = Math.max(1, layers / LAYER_PLOT.ticks), decade = 10 ** Math.floor(Math.log10(least));
  return decade * [1, 2, 5, 10].find((factor) => decade * factor >= least);
}

function layerTable(series, layers, measure) {
  const rows = el("tbody");
  const cell = (value) => el("td.number", figureOf(value, measure), isBeyond(value, measure) && " (beyond)");
  const more = paged(rows, [...Array(layers).keys()], 200, (layer) =>
    el("tr", el("th", { scope: "row" }, layer), series.map(({ values }) => cell(values[layer] ?? null))));
  const head = el("thead", el("tr", el("th", "layer"), series.map(({ name }) => el("th.number", name))));
  return el("div.scroll", { tabindex: 0 }, el("table.list", head, rows), more);
}
