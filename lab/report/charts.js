// Curves, and rows of marks along one axis.

// An x axis has a `title`, and `scale(values, width)` for the values that it must show.
const STEPS = { title: "step", scale: (values, width) => {
  const first = least(values) <= 1 ? 0 : least(values);
  return linearScale(first, Math.max(most(values), first + 1), width / 80, true);
} };

// A series has `points` as [x, value], a `paint`, and may have `stairs`, `dots` and their `radius`,
// `marks` (points to ring), a `bar` (as [x, low, high]), `ended` (the x at which it diverged),
// `missing` (each x at which it has no value for that reason) and `wild` (to leave it out of the y
// range). Values above `ceiling` are left out of that range too.
function curves(title, note, series,
  { base, zero, format, ceiling = Infinity, across = STEPS, up = title.toLowerCase(), height = 184 } = {}) {
  const usable = ([, y]) => Number.isFinite(y) && (!base || y > 0);
  series = series.map((s) => ({ missing: [], radius: 3, ...s, points: s.points.filter(usable) }));
  const tame = series.filter((s) => !s.wild && s.points.length > 0);
  const values = (tame.length > 0 ? tame : series).flatMap((s) => [...s.points, s.bar ?? []])
    .flatMap(([, ...ys]) => ys.map((y) => Math.min(y, ceiling)));
  if (values.length === 0) return null;
  if (zero) values.push(0);
  const places = series.flatMap((s) => [...s.points.map(([x]) => x), s.ended ?? [], s.missing].flat());
  // In pixels, so that crosses or bars at one x stand side by side.
  const aside = (s, isThere) => {
    const all = series.filter(isThere);
    return 11 * (all.indexOf(s) - (all.length - 1) / 2);
  };

  return figure(title, note, (width) => {
    const top = series.some((s) => s.missing.length > 0) ? 32 : 12, bottom = top + height, right = width - 14;
    const low = least(values), high = most(values), pad = (high - low) * 0.05;
    const ys = base ? logScale(base, low / 1.05, high * 1.05, 5)
      : linearScale(low >= 0 ? Math.max(0, low - pad) : low - pad, high + pad, 5);
    const ticks = ys.ticks.map(([value, text]) => [value, format ? format(value) : text]);
    const left = 18 + Math.max(40, 14 + 7 * most(ticks.map(([, text]) => text.length)));
    const xs = across.scale(places, right - left);
    const x = (at) => left + xs.at(at) * (right - left);
    const y = (value) => bottom - clamp(ys.at(value), -0.02, 1.03) * (bottom - top);

    // A curve that a later one would cover is drawn wider, so that its edges still show.
    const pixels = series.map((s) => new Map(s.points.map(([at, value]) => [at, y(value)])));
    const covers = (upper, lower) => 2 * [...lower].filter(([at, py]) => Math.abs(upper.get(at) - py) < 2).length > lower.size;
    const widths = [];
    for (let i = series.length - 1; i >= 0; --i) {
      const above = widths.filter((_, j) => !series[i].bar && covers(pixels[j], pixels[i]));
      widths[i] = above.length > 0 ? most(above) + Math.min(3, 12 / series.length) : 1.6;
    }

    const shapes = series.map((s, place) => {
      const line = s.points.map(([at, value], i) => {
        const [px, py] = [x(at).toFixed(1), y(value).toFixed(1)];
        const outside = (v) => Math.abs(ys.at(v) - 0.5) > 0.52;
        if (i === 0 || (outside(value) && outside(s.points[i - 1][1]))) return `M${px},${py}`;
        return s.stairs ? `H${px}V${py}` : `L${px},${py}`;
      });
      const dot = (more) => ([at, value]) => (value > ceiling ? arrow(x(at), y(value), s.paint, s.radius)
        : svg("circle", { cx: x(at), cy: y(value), r: Math.max(s.radius, s.bar ? 0 : 2.2 + widths[place] / 2), ...more }));
      const shift = s.bar ? aside(s, (other) => other.bar?.[0] === s.bar[0]) : 0;
      return svg("g", { transform: `translate(${shift})` },
        s.bar && rule(x(s.bar[0]), y(s.bar[1]), x(s.bar[0]), y(s.bar[2]), s.paint, { "stroke-width": 1.6 }),
        svg("path", { d: line.join(""), fill: "none", stroke: s.paint, "stroke-width": widths[place],
          "stroke-linejoin": "round", "stroke-dasharray": s.dashed ? "5 3" : "none" }),
        (s.points.length === 1 || (s.dots && s.points.length < 40)) &&
          s.points.map(dot({ fill: s.paint })),
        (s.marks ?? []).filter(usable).map(dot({ fill: "#fff", stroke: s.paint, "stroke-width": 1.4 })),
        s.ended && cross(x(s.ended), s.points.length > 0 ? y(s.points.at(-1)[1]) : top, s.paint),
        s.missing.map((at) => cross(x(at) + aside(s, (other) => other.missing.includes(at)), 10, s.paint, 4)));
    });
    return [bottom + 38,
      ticks.map(([value, text]) => [rule(left, y(value), right, y(value), zero && value === 0 ? AXIS : GRID),
        label(left - 8, y(value), text, "end")]),
      rule(left, bottom, right, bottom, AXIS),
      xs.ticks.map(([at, text]) => [rule(x(at), bottom, x(at), bottom + 4, AXIS),
        label(Math.min(x(at), width - 3.5 * text.length), bottom + 14, text)]),
      label((left + right) / 2, bottom + 30, across.title),
      label(0, 0, base ? `${up} (log scale)` : up, "middle", { transform: `translate(8,${(top + bottom) / 2}) rotate(-90)` }),
      shapes];
  });
}

// Named rows over one axis. `row.draw(x, y)` gives a row's marks. A name lies above its row where
// there is no room beside it.
function strips(title, note, rows, scaleFor, across) {
  return figure(title, note, (width) => {
    const room = 16 + 6.2 * most(rows.map((row) => row.name.length)), beside = room < width * 0.4;
    const left = beside ? room : 18, right = width - 24, pitch = beside ? 30 : 44;
    const scale = scaleFor((right - left) / 90), bottom = rows.length * pitch + 10;
    const x = (value) => left + clamp(scale.at(value), 0, 1) * (right - left);
    const letters = Math.floor((right - left) / 6.8);
    const fitted = (name) => (name.length > letters ? `${name.slice(0, letters - 1)}…` : name);
    return [bottom + 40,
      label((left + right) / 2, bottom + 30, across),
      scale.ticks.map(([value, text]) => [rule(x(value), 4, x(value), bottom, value === 0 ? AXIS : GRID),
        label(x(value), bottom + 14, text)]),
      rule(left, bottom, right, bottom, AXIS),
      rows.map((row, i) => {
        const y = (i + 1) * pitch - 8, style = `fill:${INK};stroke:#fff;stroke-width:4;paint-order:stroke`;
        return [beside ? label(left - 14, y, row.name, "end", { style })
          : label(left, y - 14, fitted(row.name), "start", { style }), row.draw(x, y)];
      })];
  });
}

const steps = (run, key) => run.step.map((step, i) => [step, run[key][i]]);
const meanNote = (run) => (run.bucket > 1 ? `Each point stands for ${whole(run.bucket)} steps.` : "");

// `runs` are [run, style] pairs. A run whose scale is always 1 has none to show.
function scaleCurves(runs) {
  const scaled = runs.filter(([run]) => run.loss_scale.some((scale) => scale !== 1));
  const skips = scaled.some(([run]) => run.skipped.some(Boolean));
  return curves("Loss scale", skips ? "A ring is a step that overflowed and was skipped." : "No step was skipped.",
    scaled.map(([run, style]) => ({ ...style, points: steps(run, "loss_scale"), stairs: true,
      wild: false, marks: steps(run, "loss_scale").filter((_, i) => run.skipped[i]) })), { base: 2 });
}

// Logarithmic when the values span so much that the small ones would lie flat on the axis.
function axisFor(series) {
  const values = series.filter((s) => !s.wild).flatMap((s) => s.points.map(([, y]) => y))
    .filter(Number.isFinite);
  return least(values) > 0 && most(values) > 30 * least(values) ? { base: 10 } : {};
}
