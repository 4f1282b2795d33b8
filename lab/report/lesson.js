// The page of a lesson: its paragraphs, tables and pictures, in the order in which it wrote them.

function lessonPicture({ title, across, up, curves: named }) {
  const series = named.map(({ points }, i) => ({ paint: colour(i), points, dots: true,
    missing: points.filter(([, y]) => y === null).map(([x]) => x) }));
  const scale = (values, width) => (across.base ? logScale(across.base, least(values), most(values), width / 70)
    : linearScale(least(values), most(values), width / 80, values.every(Number.isInteger)));
  return curves(title, [legend(named.map(({ name }, i) => [colour(i), name])),
    series.some((s) => s.missing.length > 0) && "A cross at the top is an infinity or a NaN."],
  series, { base: up.base, up: up.title, across: { title: across.title, scale }, height: 260 });
}

function lessonPage({ lesson: { name, flags, parts } }) {
  let asked = 0;
  const shown = {
    paragraph: (text) => html("p", {}, text),
    table: ([[corner, ...columns], ...rows]) => table([corner, ...columns.map((column) => `#${column}`)], rows, ""),
    picture: lessonPicture,
    command: (text) => html("pre", {}, text),
    question: (text) => html("p", {}, html("strong", {}, `${++asked}. `), text),
  };
  return [facts([["lesson", name], ...Object.entries(flags).map(([flag, value]) => [`--${flag}`, String(value)])]),
    html("article", {}, parts.flatMap(Object.entries).map(([kind, part]) => shown[kind](part)))];
}
