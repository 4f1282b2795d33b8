// The page of bench. A row is one engine's time, memory and error for one work under one recipe.

const time = (s) => (s >= 1 ? `${number(s)} s` : s >= 1e-3 ? `${number(s * 1e3)} ms` : `${number(s * 1e6)} µs`);
const speedOf = (row) => row.tokens_per_second ?? (row.flops_per_second && row.flops_per_second / 1e9);
const SHAPES = ["●", "◇", "△", "□"];

// Guardbit's mark is a filled dot, and each peer's an open shape, so that neither hides the other.
function mark(engine, x, y, paint, tip) {
  const outlines = ["m0,-7l7,7l-7,7l-7,-7z", "m0,-7l7,12h-14z", "m-6,-6h12v12h-12z"];
  return engine === 0 ? svg("circle", { cx: x, cy: y, r: 4.5, fill: paint }, svg("title", {}, tip))
    : svg("path", { d: `M${x},${y}${outlines[(engine - 1) % 3]}`, fill: "transparent", stroke: paint,
      "stroke-width": 1.8 }, svg("title", {}, tip));
}

function errorAgainstSpeed(rows, unit, recipes, engines) {
  const shown = rows.filter((row) => row.seconds && row.error > 0);
  if (shown.length === 0) return null;
  return figure("Error against speed", "Lower and further right is better. A bar spans the spread.", (width) => {
    const left = 62, right = width - 16, top = 12, bottom = 272;
    const errors = shown.map((row) => row.error);
    const ys = logScale(10, least(errors) / 1.3, most(errors) * 1.3, 7);
    const xs = linearScale(0, most(shown.map((row) => speedOf(row) * (1 + row.spread / 2))) * 1.06, (right - left) / 90);
    const x = (speed) => left + xs.at(speed) * (right - left), y = (error) => bottom - ys.at(error) * (bottom - top);
    return [bottom + 52,
      ys.ticks.map(([value, text]) => [rule(left, y(value), right, y(value), GRID), label(left - 8, y(value), text, "end")]),
      xs.ticks.map(([value, text]) => [rule(x(value), bottom, x(value), bottom + 4, AXIS), label(x(value), bottom + 14, text)]),
      rule(left, bottom, right, bottom, AXIS), label((left + right) / 2, bottom + 32, unit),
      label(0, 0, "relative error from fp64", "middle", { transform: `translate(8,${(top + bottom) / 2}) rotate(-90)` }),
      shown.map((row) => {
        const paint = colour(recipes.indexOf(row.recipe)), speed = speedOf(row), half = speed * row.spread / 2;
        return [rule(x(speed - half), y(row.error), x(speed + half), y(row.error), paint, { "stroke-width": 1.6 }),
          mark(engines.indexOf(row.engine), x(speed), y(row.error), paint, `${row.recipe}, ${row.engine}`)];
      })];
  });
}

function benchPage({ benchmark: { model, machine, version, peers, rows } }) {
  const [works, recipes, engines] = ["work", "recipe", "engine"].map((key) => unique(rows.map((row) => row[key])));
  return [
    facts([["model", model], ["processor", machine.cpu], ["device", machine.device],
      ["peak", machine.peak_flops && `${whole(machine.peak_flops / 1e9)} GFLOP/s`],
      ["bandwidth", machine.bytes_per_second && `${number(machine.bytes_per_second / 1e9)} GB/s`],
      ["guardbit", version], ...Object.entries(peers)]),
    works.map((work) => {
      const own = rows.filter((row) => row.work === work);
      const unit = own.some((row) => row.tokens_per_second) ? "tokens/s" : "GFLOP/s";
      const hasKl = own.some((row) => row.kl !== null), hasNotes = own.some((row) => row.note);
      const cells = (all, kl, note) => [...all, ...(hasKl ? [kl] : []), ...(hasNotes ? [note] : [])];
      return section(work, "", legend([...recipes.map((recipe, i) => [colour(i), recipe]),
        ...engines.map((name, i) => ["transparent", `${SHAPES[i && 1 + (i - 1) % 3]} ${name}`])]),
        panels(errorAgainstSpeed(own, unit, recipes, engines)),
        table(cells(["recipe", "engine", "#time", "#spread", `#${unit}`, "#of the limit", "#floor", "#growth", "#error"], "#KL", "note"),
          own.map((row) => cells([[swatch(colour(recipes.indexOf(row.recipe))), flowing(row.recipe)], row.engine,
            row.seconds && time(row.seconds), row.seconds && percent(row.spread), row.seconds && number(speedOf(row), 4),
            row.limit && `${percent(row.share_of_limit)} ${row.limit}`, row.floor_bytes && bytes(row.floor_bytes),
            row.growth_bytes !== null && bytes(row.growth_bytes), row.error !== null && number(row.error)],
          row.kl !== null && number(row.kl), row.note))));
    })];
}
