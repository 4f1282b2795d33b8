// The page of compare. A row is one recipe at one learning rate, with its runs.

function differences(rows, lossName) {
  const paired = (row) => row.runs.map((run, i) => [run.judged, rows[0].runs[i].judged])
    .filter((pair) => !pair.includes(null)).map(([own, first]) => own - first);
  const shown = rows.filter((row) => row.difference !== null);
  if (shown.length === 0) return null;
  const ends = shown.flatMap((row) =>
    [0, row.difference - row.margin, row.difference + row.margin, ...paired(row)]);
  const pad = (most(ends) - least(ends)) * 0.04;
  return strips(`Difference from ${rows[0].recipe}`,
    "Small dots are single seeds. A bar that crosses zero is within seed noise.",
    shown.map((row) => ({ name: row.recipe, draw: (x, y) => [
      rule(x(row.difference - row.margin), y, x(row.difference + row.margin), y, row.paint,
        { "stroke-width": 2.5, "stroke-linecap": "round" }),
      paired(row).map((d) => svg("circle", { cx: x(d), cy: y + 8, r: 2, fill: row.paint, opacity: 0.7 })),
      svg("circle", { cx: x(row.difference), cy: y, r: 4.5, fill: row.paint })] })),
    (wanted) => linearScale(least(ends) - pad, most(ends) + pad, wanted), `difference in ${lossName}`);
}

// The final losses: against the rate, and at each recipe's best rate against its bits.
function trends(byRecipe, lossName) {
  const best = byRecipe.map((rows) => rows.find((row) => row.best_lr));
  const isSweep = byRecipe[0].length > 1, rows = byRecipe.flat();
  // Later dots are smaller, so that recipes with one loss do not hide each other.
  const radius = (r) => 3 + (byRecipe.length - 1 - r) * Math.min(1.4, 4.5 / byRecipe.length);
  // A rate that ends far worse than it began would flatten all the others.
  const start = most(rows.map((row) => row.runs[0].curves.held_out[0]?.[1] ?? row.runs[0].curves.loss[0] ?? -Infinity));
  const ceiling = best.every((row) => !row || row.loss < start)
    ? start + (start - least(best.map((row) => row?.loss ?? start))) / 2 : Infinity;
  const byRate = byRecipe.map((own, r) => ({ paint: own[0].paint, dashed: own[0].style.dashed,
    dots: true, radius: radius(r), points: own.map((row) => [row.lr, row.loss]),
    missing: own.filter((row) => row.failed).map((row) => row.lr) }));
  // Without the bars, the axis would zoom in on differences that are only noise.
  const byBits = best.flatMap((row) => {
    if (!row?.bits) return [];
    const losses = row.runs.map((run) => run.judged);
    return { paint: row.paint, radius: 4, points: [[row.bits, row.loss]], bar: [row.bits, least(losses), most(losses)] };
  });
  const figures = [
    isSweep && curves("Loss against rate", ["Dots differ in size only so that none is hidden. ",
      rows.some((row) => row.failed) && "A cross is a rate that diverged. ",
      rows.some((row) => row.loss !== null && row.loss > ceiling) && "An arrow is a loss off the top."],
    byRate, { ceiling, up: lossName, across: { title: "learning rate (log scale)", scale: logScaleAt } }),
    curves("Loss against bits per operand", [isSweep && "At each recipe's best rate. ",
      rows[0].runs.length > 1 && "A bar spans the seeds. ", "Recipes of equal width stand side by side."],
    byBits, { up: lossName, across: { title: "bits per operand (log scale)", scale: logScaleAt } })];
  return figures.some(Boolean) && section("Final losses", "A dot is a mean over the seeds. Bits are the " +
    "mean width of the inputs and weights that the linear layers multiply in the forward pass, with their " +
    "share of the scales.",
    legend(byRecipe.map(([row]) => [row.paint, row.recipe])), panels(figures));
}

// How the runs of one rate went.
function courses(rows, lossName) {
  // A recipe's mean over the seeds, or the first of its runs that diverged.
  const meanCurve = (row, pointsOf) => {
    const all = (row.failed ? [row.failed] : row.runs).map((run) => pointsOf(run.curves));
    return { ...row.style, points: all[0].map(([step], i) => [step, mean(all.map((p) => p[i]?.[1] ?? NaN))]) };
  };
  const training = rows.map((row) => meanCurve(row, (run) => steps(run, "loss")));
  const gaps = rows[0].failed ? [] : training.slice(1).filter((s) => !s.wild).map((s) =>
    ({ ...s, points: s.points.map(([step, y], i) => [step, y - training[0].points[i][1]]) }));
  const held = rows.map((row) => ({ ...meanCurve(row, (run) => run.held_out), dots: true, ended: undefined }));
  const watched = rows.map((row) => [row.recipe, pooled(row.observed?.tensors ?? [])]);
  const kinds = unique(["gradient", ...Object.keys(KINDS)])
    .filter((kind) => watched.some(([, pools]) => pools.some((pool) => pool.kind === kind)));

  return [
    panels(differences(rows, lossName)),
    section("The runs", ["Losses are means over the seeds, and the loss scale is one seed's. ",
      rows.some((row) => row.failed) && "A cross ends a run that diverged. ", meanNote(rows[0].runs[0].curves)],
    legend(rows.map((row) => [row.paint, row.recipe])),
    panels(curves("Training loss", "A curve that another would hide is drawn wider.", training, axisFor(training)),
      curves("Gap in training loss", "Above zero is worse than the first recipe.", gaps, { zero: true }),
      held.some((s) => s.points.length > 2) && curves("Held-out loss", "At each evaluation.", held, axisFor(held)),
      scaleCurves(rows.map((row) => [(row.failed ?? row.runs[0]).curves, row.style])))),
    kinds.length > 0 && section("Values against their formats",
      `${RANGE_CAPTION} Each is for the recipe's main format, at the first seed's last observed step. ` +
      "Gradients include any loss scale.",
      chooser("Show", kinds.map((kind) => [kind, KINDS[kind].toLowerCase()]), (kind) =>
        histograms(watched.flatMap(([recipe, pools]) => pools.filter((pool) => pool.kind === kind)
          .sort((a, b) => b.count - a.count).slice(0, 1).map((pool) => [`${recipe} (${pool.format})`, pool])))))];
}

function comparePage({ settings, comparison: { recipes, runs, held_out: heldOut }, observed }) {
  const rates = unique(recipes.map((row) => row.lr)), each = recipes.length / rates.length;
  const isSweep = rates.length > 1, seeds = runs.length / recipes.length;
  const lossName = heldOut ? "held-out loss" : "training loss";
  const rows = recipes.map((row, place) => {
    const own = runs.filter((_, i) => i % recipes.length === place)
      .map((run) => ({ ...run, judged: heldOut ? run.eval_loss : run.loss }));
    const failed = own.find((run) => run.diverged), r = place % each;
    const style = { paint: colour(r), dashed: r >= COLOURS.length, wild: Boolean(failed), ended: failed?.steps };
    return { ...row, runs: own, failed, style, paint: style.paint, observed: observed[place] };
  });
  const byRecipe = sequence(0, each - 1).map((r) => rows.filter((_, place) => place % each === r));
  const name = (row) => [swatch(row.paint), flowing(row.recipe)];
  // Only a sweep has a column of rates.
  const withRate = (first, rate, ...rest) => [first, ...(isSweep ? [rate] : []), ...rest];
  const tones = { diverged: "bad", worse: "bad", better: "good", equivalent: "good" };
  const final = trends(byRecipe, lossName);
  const ruledByRate = (node) => {
    for (let i = each; each > 1 && i < rows.length; i += each) node.tBodies[0].rows[i].className = "group";
    return node;
  };

  return [
    facts([...runFacts(settings, rates), ["steps", whole(settings.steps)], ["seeds", String(seeds)]]),
    isSweep && final,
    section("Recipes", ["Runs with one seed share their starting weights and the order of their data. ",
      `A difference is the mean of the seeds' own differences from ${rows[0].recipe}`, isSweep && " at the same rate",
      ", with its 95% interval, which is widened for the number of differences.",
      isSweep && " A star marks each recipe's best rate."],
    ruledByRate(table(withRate("recipe", "#rate", `#${lossName}`, "#difference", "verdict", "#bits", "#tokens/s", "#memory",
      "#skipped steps"), rows.map((row) => withRate(name(row), number(row.lr),
      row.loss !== null && [isSweep && row.best_lr && "★ ", loss(row.loss)],
      row.difference !== null && interval(row.difference, row.margin),
      toned(tones[row.verdict] ?? "", row.verdict + (row.failed && seeds > 1 ? `, ${row.diverged_runs} of ${seeds}` : "")),
      row.bits !== null && number(row.bits), row.tokens_per_second > 0 && whole(row.tokens_per_second),
      row.peak_memory_bytes > 0 && bytes(row.peak_memory_bytes), number(row.skipped_steps)))))),
    isSweep ? section("One rate at a time", "The figures from here on are for the chosen rate.", chooser("Learning rate", rates.map((lr) => [lr, number(lr)]),
      (lr) => courses(rows.filter((row) => row.lr === lr), lossName),
      Math.max(0, byRecipe[0].findIndex((row) => row.best_lr))))
      : [courses(rows, lossName), final],
    !observed.some(Boolean) && unobserved(settings),
    rows.some((row) => row.failed) && section("What diverged", "", byRecipe.map((own) => {
      // Of a recipe's rates that diverged, the lowest says the most.
      const row = own.find((at) => at.failed);
      return row && [html("h3", {}, name(row), isSweep && `, rate ${number(row.lr)}`, `, seed ${row.failed.seed}`),
        html("pre", {}, row.failed.failure)];
    })),
    folded("Every run, with a link to its own report", table(withRate("recipe", "#rate", "#seed", "#steps",
      "#training loss", "#held-out loss", "report"), rows.flatMap((row) => row.runs.map((run) => withRate(name(row),
      number(row.lr), String(run.seed), whole(run.steps), run.diverged ? toned("bad", "diverged") : loss(run.loss),
      run.eval_loss !== null && loss(run.eval_loss), html("a", { href: `./${run.folder}/report.html` }, run.folder)))))),
    settingsTable({ ...settings, precision: byRecipe.map(([row]) => row.recipe), lr: isSweep ? rates : rates[0], seeds })];
}
