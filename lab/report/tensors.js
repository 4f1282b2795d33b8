// Where values lie in their formats, and maps of a figure by layer and op.

const KINDS = { activation: "Activations", operand: "Matmul operands", gradient: "Activation gradients",
  weight: "Weights", weight_gradient: "Weight gradients" };
const BAR = "#2f6ea5", SUBNORMAL = "#fbeec9", OUTSIDE = "#f8dedb";
const exponentOf = (x) => Math.floor(Math.log2(x));

// One distribution for each kind and format among `tensors`.
function pooled(tensors) {
  return Object.keys(KINDS).flatMap((kind) => {
    const ofKind = tensors.filter((t) => t.kind === kind && t.count > 0);
    return unique(ofKind.map((t) => t.format)).map((format) => {
      const some = ofKind.filter((t) => t.format === format), total = sum(some.map((t) => t.count));
      const share = (key) => sum(some.map((t) => t[key] * t.count)) / total;
      const bins = new Map();
      for (const { histogram, first_exponent: first } of some) {
        histogram.forEach((n, i) => n && bins.set(first + i, (bins.get(first + i) ?? 0) + n / total));
      }
      return { ...some[0], bins, count: total, largest: most(some.map((t) => t.largest)),
        flushed: share("flushed"), subnormal: share("subnormal"), overflowed: share("overflowed") };
    });
  });
}

function histogram(title, pool, [first, last], decades) {
  const losses = [[pool.overflowed, "overflowed"], [pool.flushed, "flushed to zero"],
    [pool.subnormal, "subnormal"]].filter(([share]) => share > 0);
  const note = losses.map(([share, what]) => `${percent(share)} ${what}`).join(", ") ||
    (pool.largest_finite > 0 ? "All in the normal range" : "Scaled, so its range moves with the data");
  return figure(title, note, (width) => {
    const left = 54, right = width - 6, top = 22, bottom = 126;
    const x = (e) => left + clamp((e - first) / (last - first), 0, 1) * (right - left);
    const y = (share) => Math.min(bottom - 1.5, top - Math.log10(share) / decades * (bottom - top));
    const band = (from, to, paint) => box(x(from), top, x(to) - x(from), bottom - top, paint);
    const bar = (from, to, share, paint, what) => share > 0 &&
      box(x(from), y(share), Math.max(x(to) - x(from) - 0.6, 1), bottom - y(share), paint,
        `${percent(share)} ${what}`);

    const [tiny, normal, huge] =
      [pool.smallest_subnormal, pool.smallest_normal, pool.largest_finite].map(Math.log2);
    const edge = (e) => e > first && e < last && rule(x(e), 5, x(e), bottom, BAD, { "stroke-width": 0.8 });
    const inward = x(huge) - x(tiny) > 84; // Or the two limits' labels would meet.
    const range = pool.largest_finite > 0 && [
      band(first, tiny, OUTSIDE), band(tiny, normal, SUBNORMAL), band(huge, last, OUTSIDE),
      edge(tiny), edge(huge),
      label(x(tiny) + (inward ? 4 : -4), 11, tiny > first ? number(2 ** tiny, 1)
        : ["← ", power(2, tiny)], inward ? "start" : "end"),
      label(x(huge) + (inward ? -4 : 4), 11, huge < last ? number(pool.largest_finite, 5)
        : [power(2, Math.round(huge)), svg("tspan", { dy: 5 }, " →")], inward ? "end" : "start")];
    const step = [2, 4, 8, 16, 32, 64, 128].find((s) => x(first + s) - left > 36) ?? 256;
    const lost = Math.max(2, (last - first) / 30);
    return [bottom + 44, range,
      label((left + right) / 2, bottom + 35, "magnitude"),
      label(0, 0, "share of values", "middle", { transform: `translate(8,${(top + bottom) / 2}) rotate(-90)` }),
      sequence(0, decades, Math.ceil(decades / 4)).map((d) => [
        rule(left, y(10 ** -d), right, y(10 ** -d), INK, { opacity: 0.08 }),
        label(left - 6, y(10 ** -d), d === 0 ? "1" : power(10, -d), "end")]),
      [...pool.bins].map(([e, share]) => e >= first &&
        bar(e, e + 1, share, BAR, `from ${number(2 ** e)} to ${number(2 ** (e + 1))}`)),
      bar(first + 0.5, first + 0.5 + lost, pool.flushed, BAD, "flushed to zero"),
      bar(last - 0.5 - lost, last - 0.5, pool.overflowed, BAD, "overflowed"),
      rule(left, bottom, right, bottom, AXIS),
      sequence(Math.ceil(first / step) * step, last - step / 4, step).map((e) => [
        rule(x(e), bottom, x(e), bottom + 4, AXIS), label(x(e), bottom + 17, e === 0 ? "1" : power(2, e))])];
  });
}

// `named` are [title, pool] pairs. They share their axes, which take in any short format's range.
function histograms(named) {
  const exponents = named.flatMap(([, pool]) => [...pool.bins.keys(),
    ...(pool.largest_finite > 0 && pool.largest_finite < 2 ** 40
      ? [pool.smallest_subnormal, pool.largest_finite].map(exponentOf) : [])]);
  const high = most([0, ...exponents]) + 6, low = Math.max(least([0, ...exponents]) - 5, high - 160);
  const decades = clamp(Math.ceil(Math.log10(most(named.map(([, pool]) => pool.count)))), 2, 9);
  return [legend([[BAR, "values held"], [BAD, "values lost"], [SUBNORMAL, "subnormal: fewer digits"],
    [OUTSIDE, "outside the format"]]),
  html("div", { class: "panels small" },
    named.map(([title, pool]) => histogram(title, pool, [low, high], decades)))];
}

const RANGE_CAPTION = "The share of values at each power of two, against the range of their format.";
const scaleNote = (scale) => (scale === 1 ? "" : ` Gradients include the loss scale of ${number(scale, 9)}.`);

function rangeSection(tensors, when, scale, suspect) {
  if (tensors.length === 0) return null;
  const inside = (path) => tensors.filter((t) => !path || `${t.module}.`.startsWith(`${path}.`));
  const paths = unique([suspect, "", ...tensors.map((t) => t.module)])
    .filter((path) => path !== undefined && inside(path).length > 0);
  return section("Values against their formats", `${RANGE_CAPTION} ${when}${scaleNote(scale)}`,
    chooser("Module", paths.map((path) => [path, path || "the whole model"]), (path) =>
      histograms(pooled(inside(path)).map((pool) => [`${KINDS[pool.kind]} in ${pool.format}`, pool]))));
}

const RAMP = [[247, 249, 240], [190, 226, 196], [84, 178, 196], [38, 100, 170], [20, 30, 90]];
function shade(t) {
  const at = clamp(t, 0, 1) * (RAMP.length - 1), i = Math.min(Math.floor(at), RAMP.length - 2);
  return `rgb(${RAMP[i].map((c, k) => Math.round(c + (RAMP[i + 1][k] - c) * (at - i)))})`;
}

// Cells have a `layer` (-1 outside the blocks), an `op` that names their row, a `value` (null if it
// is not finite) and a `tip`. Of two cells in one place, the worse is shown.
function layerMap(title, note, cells, { ops, layers, low, high, format, measure }) {
  if (cells.length === 0) return null;
  const worst = new Map(), size = (cell) => cell.value ?? Infinity;
  for (const cell of cells) {
    const place = `${cell.layer} ${cell.op}`;
    if (!worst.has(place) || size(cell) > size(worst.get(place))) worst.set(place, cell);
  }
  return figure(title, note, (width) => {
    const left = Math.min(width * 0.52, 14 + 6.3 * most(ops.map((op) => op.length)));
    const top = 24, pitch = 19, across = (width - left) / layers, bottom = top + ops.length * pitch;
    const every = [1, 2, 5, 10, 20].find((n) => n * across >= 22) ?? 50, gap = across > 8 ? 1 : 0;
    const scale = logScale(10, low, high, (width - left) / 70);
    const key = (t) => left + 18 + t * (width - left - 46);
    return [bottom + 42,
      label(left - 8, 13, "layer", "end"),
      sequence(0, layers - 1, every).map((i) => label(left + (i + 0.5) * across, 13, String(i))),
      ops.map((op, i) => label(left - 8, top + (i + 0.5) * pitch, op, "end", { style: `fill:${INK}` })),
      [...worst.values()].map(({ layer, op, value, tip }) => {
        const x = left + Math.max(layer, 0) * across, y = top + ops.indexOf(op) * pitch;
        const w = (layer < 0 ? width - left : across) - gap, t = value === null ? 1 : scale.at(value);
        const text = value === null ? "∞" : format(value);
        return [box(x, y, w, pitch - 1, value === null ? BAD : shade(t),
          `${tip}: ${value === null ? "not finite" : text}`),
        (w > 50 && w > 6.2 * text.length || value === null) && label(x + w / 2, y + pitch / 2, text, "middle",
          { style: `fill:${t > 0.6 ? "#fff" : INK};font-size:11px;pointer-events:none` })];
      }),
      sequence(0, 39).map((i) => box(key(i / 40), bottom + 10, key(1 / 40) - key(0) + 0.5, 8, shade(i / 39))),
      label(left - 8, bottom + 14, measure, "end"),
      scale.ticks.map(([value]) => label(key(scale.at(value)), bottom + 30, format(value)))];
  });
}

// What rounding lost in a run, from its telemetry.
function lossMaps(tensors) {
  const cellsOf = (kinds, key) => tensors.filter((t) => kinds.includes(t.kind) && t[key] !== null)
    .map((t) => {
      const [, layer, inner] = t.module.match(/\.(\d+)(?:\.(.*))?$/) ?? [0, -1, t.module];
      return { layer: Number(layer), op: inner || t.op, value: t[key], tip: `${t.module} (${t.op})` };
    });
  const maps = [["Activations that overflowed", ["activation", "operand"], "overflowed"],
    ["Activations flushed to zero", ["activation", "operand"], "flushed"],
    ["Gradients that overflowed", ["gradient", "weight_gradient"], "overflowed"],
    ["Gradients flushed to zero", ["gradient", "weight_gradient"], "flushed"],
    ["Updates erased", ["weight"], "erased"]].map(([title, kinds, key]) => {
    const cells = cellsOf(kinds, key);
    if (!cells.some((cell) => cell.value >= 1e-4)) return null;
    const order = unique(cellsOf(["activation", ...kinds], "count").map((cell) => cell.op));
    return layerMap(title, key === "erased" ? "The median over the observed steps." : "At the last observed step.",
      cells, { ops: order.filter((op) => cells.some((cell) => cell.op === op)), low: key === "erased" ? 1e-2 : 1e-4, high: 1,
        layers: most([0, ...cells.map((cell) => cell.layer)]) + 1, format: percent, measure: "share" });
  });
  return section("What rounding lost, by layer and op", maps.some(Boolean)
    ? "A cell is the share of the worst tensor there."
    : "No tensor had more than 0.01% of its values overflow or flush to zero, or of its updates erased.",
  panels(maps));
}

// `map` is that of `diagnose --json`.
function errorMaps(map, tolerance) {
  if (map.length === 0) return null;
  const layout = { ops: unique(map.map((cell) => cell.column)), format: percent, measure: "error",
    layers: most([0, ...map.map((cell) => cell.layer)]) + 1 };
  const show = (key) => {
    // Tied to the tolerance, so that a healthy run looks pale.
    layout.low = Math.max(tolerance, 1e-15) / 100;
    layout.high = clamp(most(map.map((cell) => cell[key] ?? 0)), 500 * layout.low, Math.max(1, tolerance));
    return panels([["forward", "Forward pass"], ["backward", "Backward pass"]].map(([pass, title]) =>
      layerMap(title, "", map.filter((cell) => cell.pass === pass).map((cell) => ({ layer: cell.layer,
        op: cell.column, value: cell[key], tip: `${cell.module} (${cell.op})` })), { ...layout })));
  };
  return section("Error by layer and op",
    "Each op was run again in fp64 on the same inputs. The difference, over the norm of the result, " +
    "is the error that it adds; the rest it inherits. The map ends at a value that is not finite.",
    chooser("Error that each op", [["added", "adds"], ["inherited", "inherits"]], show));
}
