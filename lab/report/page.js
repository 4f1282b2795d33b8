// The three pages. lab/report/report.cpp writes their findings and their data.

const code = (text) => html("code", {}, text);
const toned = (tone, text) => html("span", { class: `verdict ${tone}` }, text);
const folded = (title, ...children) => html("details", {}, html("summary", {}, title), children);
const HEALTHY = "#d5ecdf";
const unobserved = ({ observe }) => html("p", { class: "caption aside" }, observe > 0
  ? `With --observe ${observe}, the run ended before a step was observed.`
  : ["Add ", code("--observe N"), " to see how the values lie in their formats."]);

const settingsTable = (settings) => folded("All settings", html("pre", {}, Object.entries(settings)
  .filter(([, value]) => value !== null && String(value) !== "")
  .map(([name, value]) => `${name.replaceAll("_", "-")} = ${JSON.stringify(value)}`).join("\n")));

const runFacts = (s) => [["model", s.model],
  ["data", s.data !== "" && [s.data].flat().join(", ")], ["trained", s.lora_rank > 0 ? `LoRA, rank ${s.lora_rank}`
    : s.adapter ? "an adapter" : s.data !== "" && "every weight"],
  ["batch", count(s.batch, "row")], ["learning rate", number(s.lr)],
  ["device", s.fsdp * s.tp > 1 ? `${s.device}, fsdp ${s.fsdp} × tp ${s.tp}` : s.device]];

function trainPage({ settings, summary, run, failure, observed, trends }) {
  const style = { paint: colour(1), ended: failure ? run.step.at(-1) : undefined };
  const losses = [{ ...style, points: steps(run, "loss") },
    { paint: colour(5), points: run.held_out, dots: true, dashed: true }];
  const norms = [{ ...style, points: steps(run, "grad_norm") }];
  const shares = [["erased", "updates erased"], ["flushed", "gradients flushed"]];
  return [
    facts([["recipe", settings.precision], ...runFacts(settings),
      summary && ["speed", `${whole(summary.tokens_per_second)} tokens/s`],
      summary && ["memory", bytes(summary.peak_memory_bytes)]]),
    failure && section("What stopped it", "", html("pre", {}, failure)),
    section("The run", [meanNote(run), failure && " A cross marks the step that diverged."], panels(
      curves("Loss", run.held_out.length > 0 ? legend([[colour(1), "training"], [colour(5), "held-out"]])
        : "The mean over each step's tokens.", losses, axisFor(losses)),
      curves("Gradient norm", "Before clipping.", norms, axisFor(norms)),
      scaleCurves([[run, style]]),
      trends.step.length > 1 && curves("Lost to rounding",
        legend(shares.map(([, name], i) => [colour(3 + i), name])),
        shares.map(([key], i) => ({ paint: colour(3 + i), points: steps(trends, key), dots: true })),
        { zero: true, format: percent }))),
    observed ? [rangeSection(observed.tensors, `From step ${observed.step}.`, observed.loss_scale),
      lossMaps(observed.tensors)] : unobserved(settings),
    settingsTable(settings)];
}

function differences(rows, lossOf) {
  const paired = (row) => row.runs.map((run, i) => [lossOf(run), lossOf(rows[0].runs[i])])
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
    (wanted) => linearScale(least(ends) - pad, most(ends) + pad, wanted));
}

function comparePage({ settings, comparison: { recipes, runs, held_out: heldOut }, observed }) {
  const rows = recipes.map((row, r) => {
    const own = runs.filter((_, i) => i % recipes.length === r), failed = own.find((run) => run.diverged);
    const style = { paint: colour(r), dashed: r >= COLOURS.length, wild: Boolean(failed), ended: failed?.steps };
    return { ...row, runs: own, failed, style, paint: style.paint };
  });
  // A recipe's mean over the seeds, or the first of its runs that diverged.
  const meanCurve = (row, pointsOf) => {
    const all = (row.failed ? [row.failed] : row.runs).map((run) => pointsOf(run.curves));
    return { ...row.style, points: all[0].map(([step], i) => [step, mean(all.map((p) => p[i]?.[1] ?? NaN))]) };
  };
  const training = rows.map((row) => meanCurve(row, (run) => steps(run, "loss")));
  const gaps = rows[0].failed ? [] : training.slice(1).filter((s) => !s.wild).map((s) =>
    ({ ...s, points: s.points.map(([step, y], i) => [step, y - training[0].points[i][1]]) }));
  const held = rows.map((row) => ({ ...meanCurve(row, (run) => run.held_out), dots: true, ended: undefined }));
  const name = (row) => [swatch(row.paint), flowing(row.recipe)], seeds = rows[0].runs.length;
  const tones = { diverged: "bad", worse: "bad", better: "good", equivalent: "good" };
  const watched = rows.map((row, r) => [row.recipe, pooled(observed[r]?.tensors ?? [])]);
  const kinds = unique(["gradient", ...Object.keys(KINDS)])
    .filter((kind) => watched.some(([, pools]) => pools.some((pool) => pool.kind === kind)));

  return [
    facts([...runFacts(settings), ["steps", whole(settings.steps)], ["seeds", String(seeds)]]),
    section("Recipes", "Runs with one seed share their starting weights and the order of their data. " +
      `A difference is the mean of the seeds' own differences from ${rows[0].recipe}, with its 95% interval, ` +
      "which is widened for the number of recipes.",
    table(["recipe", heldOut ? "#held-out loss" : "#training loss", "#difference", "verdict", "#tokens/s",
      "#memory", "#skipped steps"], rows.map((row) => [name(row), row.loss !== null && loss(row.loss),
      row.difference !== null && interval(row.difference, row.margin),
      toned(tones[row.verdict] ?? "", row.verdict + (row.failed && seeds > 1 ? `, ${row.diverged_runs} of ${seeds}` : "")),
      row.tokens_per_second > 0 && whole(row.tokens_per_second),
      row.peak_memory_bytes > 0 && bytes(row.peak_memory_bytes), number(row.skipped_steps)])),
    panels(differences(rows, (run) => (heldOut ? run.eval_loss : run.loss)))),
    section("The runs", ["Losses are means over the seeds, and the loss scale is one seed's. ",
      rows.some((row) => row.failed) && "A cross ends a run that diverged. ", meanNote(rows[0].runs[0].curves)],
    legend(rows.map((row) => [row.paint, row.recipe])),
    panels(curves("Training loss", "Curves that agree hide each other.", training, axisFor(training)),
      curves("Gap in training loss", "Above zero is worse than the first recipe.", gaps, { zero: true }),
      held.some((s) => s.points.length > 2) && curves("Held-out loss", "At each evaluation.", held, axisFor(held)),
      scaleCurves(rows.map((row) => [(row.failed ?? row.runs[0]).curves, row.style])))),
    kinds.length === 0 ? unobserved(settings) : section("Values against their formats",
      `${RANGE_CAPTION} Each is for the recipe's main format, at the first seed's last observed step. ` +
      "Gradients include any loss scale.",
      chooser("Show", kinds.map((kind) => [kind, KINDS[kind].toLowerCase()]), (kind) =>
        histograms(watched.flatMap(([recipe, pools]) => pools.filter((pool) => pool.kind === kind)
          .sort((a, b) => b.count - a.count).slice(0, 1).map((pool) => [`${recipe} (${pool.format})`, pool]))))),
    rows.some((row) => row.failed) && section("What diverged", "", rows.filter((row) => row.failed).map((row) =>
      [html("h3", {}, name(row), `, seed ${row.failed.seed}`), html("pre", {}, row.failed.failure)])),
    folded("Every run, with a link to its own report", table(["recipe", "#seed", "#steps", "#training loss",
      "#held-out loss", "report"], rows.flatMap((row) => row.runs.map((run) => [name(row), String(run.seed),
      whole(run.steps), run.diverged ? toned("bad", "diverged") : loss(run.loss),
      run.eval_loss !== null && loss(run.eval_loss), html("a", { href: `./${run.folder}/report.html` }, run.folder)])))),
    settingsTable({ ...settings, precision: recipes.map((row) => row.recipe), seeds })];
}

// A model whose result is no loss is judged by its output.
const judged = (d) => "output_error" in d ? "output" : "gradient";
const errorOf = (part) => part?.[`${judged(part)}_error`];

function errorBudget(d) {
  const rows = [[judged(d), errorOf(d), d.tolerance, errorOf(d.cure)],
    d.batch_errors.length > 1 && [`worst of ${d.batch_errors.length} batches`,
      d.batch_errors.includes(null) ? null : most(d.batch_errors), d.tolerance, d.cure ? most(d.cure.batch_errors) : undefined],
    d.bias !== null && ["its bias", d.bias], d.noise !== null && ["its noise", d.noise],
    d.reduction_error > 0 && ["reduction", d.reduction_error],
    Number.isFinite(d.gradient_error) && d.update.tolerance !== null && ["update", d.update.error, d.update.tolerance, d.cure?.update_error]].filter(Boolean);
  const values = rows.flatMap((row) => row.slice(1)).filter((value) => value > 0);
  if (values.length === 0) return null;
  const dot = (cx, cy, paint, text) => [svg("circle", { cx, cy, r: 5, fill: paint }),
    label(cx, cy - 12, text, "middle", { style: `fill:${paint};font-size:11px` })];
  return strips("Relative error", legend([[INK, "under the recipe"], d.cure && [GOOD, "under the fix"],
    [HEALTHY, "within the tolerance"]].filter(Boolean)),
  rows.map(([name, error, tolerance, cured]) => ({ name, draw: (x, y) => [
    tolerance > 0 && box(x(0), y - 6, x(tolerance) - x(0), 12, HEALTHY, `up to ${percent(tolerance)}`),
    Number.isFinite(cured) && [rule(x(error ?? Infinity), y, x(cured), y, AXIS),
      dot(x(cured), y, GOOD, Math.abs(x(cured) - x(error ?? Infinity)) > 44 ? percent(cured) : "")],
    dot(x(error ?? Infinity), y, error === null ? BAD : INK, error === null ? "∞" : percent(error))] })),
  (wanted) => {
    const scale = logScale(10, least(values) / 2, most([...values, errorOf(d) ?? 1]) * 2, wanted);
    return { ...scale, ticks: scale.ticks.map(([value]) => [value, percent(value)]) };
  });
}

// Rows of [name, share, limit] along one axis of percentages.
function shareStrips(title, note, rows) {
  const top = most(rows.flatMap(([, share, limit]) => [share ?? 0, limit ?? 0]));
  return top > 0 && strips(title, note, rows.map(([name, share, limit]) => ({ name, draw: (x, y) => [
    limit > 0 && box(x(0), y - 6, x(limit) - x(0), 12, HEALTHY, `up to ${percent(limit)}`),
    svg("circle", { cx: x(share ?? Infinity), cy: y, r: 5, fill: share === null ? BAD : INK }),
    label(x(share ?? Infinity), y - 12, share === null ? "∞" : percent(share))] })),
  (wanted) => {
    const scale = linearScale(0, top * 1.1, wanted);
    return { ...scale, ticks: scale.ticks.map(([value]) => [value, percent(value)]) };
  });
}

function retrainingSection({ from_step: from, failing_step: failing, losses, fix_losses: fixed }) {
  const points = (values) => values.map((value, i) => [from + i + 1, value ?? NaN]);
  const series = [{ paint: BAD, points: points(losses), dots: true, ended: failing },
    { paint: GOOD, points: points(fixed) }];
  return section("Before and after the failure", `Training ran again from step ${from + 1}.`,
    legend([[BAD, "the run"], [GOOD, "under the fix"]]),
    panels(curves("Loss", "A cross marks the step that failed.", series, axisFor(series))));
}

function diagnosePage({ diagnosis: d }) {
  const cure = d.cure, tones = { fine: "good", inaccurate: "bad", overflows: "bad" };
  const figures = {
    retraining: d.retraining && retrainingSection(d.retraining),
    updates: d.figure === "updates" && section("The updates",
      "AdamW took 32 steps under the recipe and in fp64, with the same gradients.",
      panels(shareStrips("Weight updates", "The band is the tolerance.", [["erased at first", d.update.erased],
        ["error of the movement", d.update.error, d.update.tolerance],
        ["under the fix", cure.update_error, d.update.tolerance]]))),
    roles: d.roles.length > 0 && section("What each role costs", `The ${judged(d)}'s error with one role wider.`,
      panels(shareStrips("Error by role", "The band is the tolerance.", [["as it is", errorOf(d), d.tolerance],
        ...d.roles.map((role) => [role.overrides, errorOf(role), d.tolerance])]))),
    errors: section(`Distance from ${d.reference}`,
      "An error is the norm of a difference over the norm of the reference.", panels(errorBudget(d))),
    map: errorMaps(d.map, d.tolerance),
    ranges: rangeSection(d.tensors, errorOf(d) === null ? "Up to the first bad value." : "", d.loss_scale,
      d.sites[0]?.module),
  };
  const confirmed = cure && (cure.confirmed_on === 0 ? "It is unconfirmed on any other batch."
    : `Of ${cure.batch_errors.length} batches, ${cure.confirmed_on} played no part in choosing it.`);
  return [
    facts([["recipe", d.recipe], ["model", d.model],
      ["reference", d.reference], ["batch", `${count(d.tokens, d.rows === d.tokens ? "example" : "token")} of step ${d.step}`],
      ["loss", d.loss !== null && loss(d.loss)], ["reference loss", d.reference_loss !== null && loss(d.reference_loss)],
      ["loss scale", d.loss_scale !== 1 && number(d.loss_scale, 9)]]),
    figures[d.figure],
    cure && section("The fix", `Its ${judged(d)} error is at most ${percent(most(cure.batch_errors))}. ${confirmed} ` +
      `A rank needs ${bytes(cure.bytes_after)} with it, and ` +
      `${bytes(cure.bytes_before)} without.${cure.minimal ? "" : " A smaller fix may exist."}`,
    html("pre", { class: "fix" }, flowing(`--precision '${d.fix.replaceAll("'", "'\\''")}'`))),
    d.sites.length > 0 && section("Where the bits are lost", "The worst site is first.",
      table(["site", "role", "#error", "evidence"],
        d.sites.map((site) => [site.module || "the whole model", code(site.role), percent(site.error), site.finding]))),
    cure && d.code && section("The fix in plain PyTorch", "It needs no Guardbit.", html("pre", {}, d.code)),
    d.notes?.map((note) => html("p", { class: "caption aside" }, note)),
    Object.entries(figures).filter(([name]) => name !== d.figure).map(([, figure]) => figure),
    d.pytorch.length > 0 && section("In eager PyTorch",
      "Guardbit keeps attention scores and logits wide. This is what rounding them would do.",
      table(["role", "verdict", "evidence"], d.pytorch.map((check) =>
        [`${check.role} in ${check.format}`, toned(tones[check.verdict], check.verdict), check.finding]))),
    d.not_modelled.length > 0 && html("p", { class: "caption aside" },
      `Not modelled: ${d.not_modelled.join("; ")}.`)];
}

const data = JSON.parse(document.getElementById("data").textContent);
const pages = { train: trainPage, compare: comparePage, diagnose: diagnosePage };
for (const node of document.querySelectorAll("h1, .lead")) {
  node.replaceChildren(html("span", {}, flowing(node.textContent)));
}
fill(document.querySelector("main"), {}, pages[data.kind](data));
drawFigures();
