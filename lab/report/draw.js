// Elements, numbers and axes. Text reaches the page only through `append`, which never parses it.

const INK = "#1b1f27", GRID = "#e7e9ed", AXIS = "#9aa1ac", BAD = "#b3261e", GOOD = "#0b6e4f";
// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS = ["#30343c", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9"];
const colour = (i) => COLOURS[i % COLOURS.length];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Text whose lines break after a recipe's commas, and not at its hyphens.
const flowing = (text) => text.split(/(?<=[, ])/).map((word) =>
  (/[-=]/.test(word) ? [html("span", { class: "piece" }, word.trimEnd()), word.endsWith(" ") && " "] : word));

const label = (x, y, text, anchor = "middle", more = {}) =>
  svg("text", { x, y, "text-anchor": anchor, "dominant-baseline": "central", ...more }, text);
const rule = (x1, y1, x2, y2, stroke, more = {}) =>
  svg("line", { x1, y1, x2, y2, stroke, ...more });
const box = (x, y, width, height, paint, tip) =>
  svg("rect", { x, y, width: Math.max(width, 0), height: Math.max(height, 0), fill: paint },
    tip && svg("title", {}, tip));
const cross = (x, y, stroke, r = 4.5) =>
  svg("path", { d: `M${x - r},${y - r}l${2 * r},${2 * r}m0,${-2 * r}l${-2 * r},${2 * r}`,
    stroke, "stroke-width": 2.2 });
const arrow = (x, y, paint, r) => svg("path", { d: `M${x},${y - r - 1}l${r + 1},${2 * r}h${-2 * r - 2}z`, fill: paint });

const sum = (values) => values.reduce((a, b) => a + b, 0);
const mean = (values) => sum(values) / values.length;
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const unique = (values) => [...new Set(values)];
const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const sequence = (first, last, step = 1) =>
  Array.from({ length: Math.max(0, Math.floor((last - first) / step) + 1) },
    (_, i) => first + i * step);

// JSON has null for a number that is not finite.
function number(x, digits = 3) {
  if (!Number.isFinite(x)) return "not finite";
  const plain = x === 0 || (Math.abs(x) >= 1e-4 && Math.abs(x) < 1e6);
  const short = Number(x.toPrecision(digits));
  return (plain ? String(short) : short.toExponential().replace("+", "")).replaceAll("-", "−");
}
const signed = (x) => (x > 0 ? "+" : "") + number(x);
const percent = (share) =>
  (share === null ? number(share) : `${number(100 * share, share >= 0.1 ? 3 : 2)}%`);
// Both numbers end at the margin's second digit.
function interval(x, margin) {
  if (margin === null) return signed(x);
  const places = Math.max(0, 1 - Math.floor(Math.log10(margin)));
  if (places > 6) return `${signed(x)} ± ${number(margin, 2)}`;
  return `${x < 0 ? "−" : "+"}${Math.abs(x).toFixed(places)} ± ${margin.toFixed(places)}`;
}
const whole = (x) => Math.round(x).toLocaleString("en-US");
const bytes = (x) => (x >= 1e9 ? `${number(x / 1e9)} GB` : `${number(x / 1e6)} MB`);
const count = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
const loss = (x) => (Number.isFinite(x) && x < 1e4 ? x.toFixed(4) : number(x));
const power = (base, exponent) =>
  [String(base), svg("tspan", { dy: -5, "font-size": 9.5 }, number(exponent, 6))];

// A scale maps [low, high] to [0, 1], and has about `wanted` ticks.
function linearScale(low, high, wanted, integers = false) {
  if (!(high > low)) [low, high] = [low - (Math.abs(low) / 10 || 1), low + (Math.abs(low) / 10 || 1)];
  const rough = Math.max((high - low) / wanted, integers ? 1 : 0);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((m) => m * decade >= rough * 0.75);
  const places = -Math.floor(Math.log10(step) + 1e-9);
  const text = (x) => (x !== 0 && places > 0 && places < 5 ? x.toFixed(places).replace("-", "−") : number(x, 7));
  const ticks = sequence(Math.ceil(low / step), Math.floor(high / step)).map((i) => [i * step, text(i * step)]);
  return { at: (x) => (x - low) / (high - low), ticks };
}

function logScale(base, low, high, wanted) {
  const log = base === 2 ? Math.log2 : Math.log10;
  const first = Math.floor(log(low)), last = Math.max(Math.ceil(log(high)), first + 1);
  const step = Math.ceil((last - first) / wanted);
  const ticks = sequence(Math.ceil(first / step) * step, last, step)
    .map((e) => [base ** e, base === 10 && first > -4 && last < 4 ? number(10 ** e) : power(base, e)]);
  return { at: (x) => (log(x) - first) / (last - first), ticks };
}

// A logarithmic scale that just covers a few values, with a tick at each, labelled if there is room.
function logScaleAt(values, width) {
  const low = Math.log(least(values)), span = Math.log(most(values)) - low;
  const at = (x) => (span > 0 ? 0.06 + 0.88 * (Math.log(x) - low) / span : 0.5);
  const ticks = [];
  for (const value of unique(values).sort((a, b) => a - b)) {
    const [last, before] = ticks.findLast(([, shown]) => shown) ?? [], text = number(value);
    const fits = !last || (at(value) - at(last)) * width > 3.4 * (before.length + text.length) + 3;
    ticks.push([value, fits ? text : ""]);
  }
  return { at, ticks };
}

// `draw(width)` gives [height, ...shapes]. It is called again when the width changes, so that text
// keeps its size on any screen.
function figure(title, note, draw) {
  const node = html("figure", {}, html("h3", {}, flowing(title)), html("div", { class: "caption" }, note));
  node.prepend(saveButton(node, title));
  let drawn = 0;
  node.redraw = () => {
    const width = node.clientWidth;
    if (width === drawn || width === 0) return;
    drawn = width;
    const [height, ...shapes] = draw(width);
    node.querySelector("svg")?.remove();
    node.append(svg("svg", { width, height, viewBox: `0 0 ${width} ${height}`, role: "img",
      "aria-label": title }, shapes));
  };
  // Later, since a figure that grew inside the observer's own callback would be an error.
  new ResizeObserver(() => requestAnimationFrame(node.redraw)).observe(node);
  return node;
}
const drawFigures = () => document.querySelectorAll("figure").forEach((node) => node.redraw());

const panels = (...figures) =>
  html("div", { class: figures.flat().filter(Boolean).length === 3 ? "panels three" : "panels" }, figures);
const section = (title, caption, ...children) =>
  html("section", {}, html("h2", {}, title), html("p", { class: "caption" }, caption), children);
const swatch = (paint) => html("span", { class: "swatch", style: `background:${paint}` });
const legend = (entries) =>
  html("div", { class: "legend" }, entries.map(([paint, name]) => html("span", {}, swatch(paint), flowing(name))));
const facts = (pairs) =>
  html("dl", { class: "facts" }, pairs.filter((pair) => pair && pair[1])
    .map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, flowing(value)))));

// A column whose name starts with # holds numbers.
function table(columns, rows, onPhone = "cards") {
  const name = (i) => columns[i].replace(/^#/, "");
  const kind = (i) => (columns[i][0] === "#" ? "number" : "");
  return html("table", { class: onPhone },
    html("thead", {}, html("tr", {}, columns.map((_, i) => html("th", { class: kind(i) }, name(i))))),
    html("tbody", {}, rows.map((row) => html("tr", {},
      row.map((cell, i) => html("td", { class: kind(i), "data-label": name(i) }, cell))))));
}

// A menu of [value, text] pairs, above what `show(value)` gives for the chosen one.
function chooser(name, options, show, chosen = 0) {
  const menu = html("select", {}, options.map(([, text]) => html("option", {}, text)));
  menu.selectedIndex = chosen;
  const shown = html("div", {}, show(options[chosen][0]));
  menu.onchange = () => {
    shown.replaceChildren(html("div", {}, show(options[menu.selectedIndex][0])));
    drawFigures();
  };
  return [options.length > 1 && html("label", {}, name, menu), shown];
}
