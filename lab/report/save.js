// A figure as a file of its own, for a slide. It takes along its title, legend and fonts, which on
// the page lie outside the drawing.

function asSvgFile(node) {
  const drawing = node.querySelector("svg").cloneNode(true), margin = 12;
  const [width, height] = ["width", "height"].map((side) => Number(drawing.getAttribute(side)));
  const key = node.querySelector(".legend") ?? node.closest("section")?.querySelector(".legend:not(figure *)");
  const ruler = document.createElement("canvas").getContext("2d"), font = "Helvetica, Arial, sans-serif";
  ruler.font = `12px ${font}`;
  let x = 0, y = key ? 32 : 14, widest = width;
  const entries = [...key?.children ?? []].map((entry) => {
    const room = 32 + ruler.measureText(entry.textContent).width;
    if (x > 0 && x + room > width) [x, y] = [0, y + 18];
    x += room;
    widest = Math.max(widest, x);
    return [box(x - room, y - 5, 11, 11, entry.firstChild.style.backgroundColor),
      label(x - room + 16, y, entry.textContent, "start")];
  });
  const title = drawing.getAttribute("aria-label");
  ruler.font = `bold 14px ${font}`;
  const size = { width: Math.max(widest, ruler.measureText(title).width) + 2 * margin, height: y + 12 + height + 2 * margin };
  return new XMLSerializer().serializeToString(
    svg("svg", { ...size, viewBox: `0 0 ${size.width} ${size.height}`, fill: INK, "font-family": font, "font-size": 12 },
      box(0, 0, size.width, size.height, "#fff"),
      svg("g", { transform: `translate(${margin},${margin})` },
        label(0, 8, title, "start", { "font-size": 14, "font-weight": "bold" }), entries,
        svg("g", { transform: `translate(0,${y + 12})` }, [...drawing.childNodes]))));
}

function saveButton(node, title) {
  const button = html("button", { type: "button" }, "Save as SVG");
  button.onclick = () => html("a", {
    download: `${title.toLowerCase().replace(/[^a-z0-9]+/g, "-")}.svg`,
    href: `data:image/svg+xml,${encodeURIComponent(asSvgFile(node))}` }).click();
  return button;
}
