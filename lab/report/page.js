// The pages of train and diagnose, and the choice of page. lab/report/report.cpp writes their findings
// and their data.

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

const runFacts = (s, rates = [s.lr]) => [["model", s.model],
  ["data", s.data !== "" && [s.data].flat().join(", ")], ["trained", s.lora_rank > 0 ? `LoRA, rank ${s.lora_rank}`
    : s.adapter ? "an adapter" : s.data !== "" && "every weight"],
  ["batch", count(s.batch, "row")], [rates.length > 1 ? "learning rates" : "learning rate", rates.map((lr) => number(lr)).join(", ")],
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
        { zero: true, format: percent, up: "share of the values" }))),
    observed ? [rangeSection(observed.tensors, `From step ${observed.step}.`, observed.loss_scale),
      lossMaps(observed.tensors)] : unobserved(settings),
    settingsTable(settings)];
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
  }, "relative error (log scale)");
}

// Rows of [name, share, limit] along one axis of percentages.
function shareStrips(title, note, rows, across) {
  const top = most(rows.flatMap(([, share, limit]) => [share ?? 0, limit ?? 0]));
  return top > 0 && strips(title, note, rows.map(([name, share, limit]) => ({ name, draw: (x, y) => [
    limit > 0 && box(x(0), y - 6, x(limit) - x(0), 12, HEALTHY, `up to ${percent(limit)}`),
    svg("circle", { cx: x(share ?? Infinity), cy: y, r: 5, fill: share === null ? BAD : INK }),
    label(x(share ?? Infinity), y - 12, share === null ? "∞" : percent(share))] })),
  (wanted) => {
    const scale = linearScale(0, top * 1.1, wanted);
    return { ...scale, ticks: scale.ticks.map(([value]) => [value, percent(value)]) };
  }, across);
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
      "The optimizer took 32 steps under the recipe and in fp64, with the same gradients.",
      panels(shareStrips("Weight updates", "The band is the tolerance.", [["erased at first", d.update.erased],
        ["error of the movement", d.update.error, d.update.tolerance],
        ["under the fix", cure.update_error, d.update.tolerance]], "share of the updates"))),
    roles: d.roles.length > 0 && section("What each role costs", `The ${judged(d)}'s error with one role wider.`,
      panels(shareStrips("Error by role", "The band is the tolerance.", [["as it is", errorOf(d), d.tolerance],
        ...d.roles.map((role) => [role.overrides, errorOf(role), d.tolerance])], "relative error"))),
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
    d.sites.length > 0 && section("Where accuracy is lost", "The worst site is first.",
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
const pages = { train: trainPage, compare: comparePage, diagnose: diagnosePage, bench: benchPage, lesson: lessonPage };
for (const node of document.querySelectorAll("h1, .lead")) {
  node.replaceChildren(html("span", {}, flowing(node.textContent)));
}
fill(document.querySelector("main"), {}, pages[data.kind](data));
drawFigures();
