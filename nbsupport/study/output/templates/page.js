// Fits the figures and tables to the window and to paper, and marks the chapter in view.
const NARROW_WIDTH = 600; // below this, legends move under the plot
const MAX_FIGURE_WIDTH = 900;
const MIN_PLOT_WIDTH = 100;
const PRINT_WIDTH = 670; // A4, within the margins of page.css
const TITLE_HEIGHT = 40;
const pendingFigures = new Set();
let drawing = new Promise((resolve) => addEventListener("load", () => setTimeout(resolve)));

function buildLayout(figure, width, isNarrow) {
  const layout = { ...figure.layout, title: undefined, width };
  const defaults = layout.template?.layout ?? {};
  const margin = { ...defaults.margin, ...layout.margin };
  layout.margin = { ...margin, t: Math.max((margin.t ?? 100) - TITLE_HEIGHT, 25) };
  layout.height = (layout.height ?? defaults.height ?? 400) - TITLE_HEIGHT;
  if (!isNarrow) return layout;

  layout.dragmode = false; // a swipe must scroll the page
  layout.margin = { ...layout.margin, l: 10, r: 10 };
  layout.font = { ...layout.font, size: 11 };
  const anchor = { x: 0, xanchor: "left", xref: "container", y: 0, yanchor: "bottom", yref: "container" };
  const title = { ...layout.legend?.title, side: "top" };
  layout.legend = { ...layout.legend, ...anchor, title, orientation: "h", maxheight: 0.6 };
  const entryCount = figure.data.filter((trace) => trace.name && trace.showlegend !== false).length;
  if (entryCount > 1 && layout.showlegend !== false) layout.height += 20 + 12 * entryCount;
  return layout;
}

// Counts the labels that are cut off or run into another, and a plot that they squeeze.
function countLayoutFaults(element) {
  const measure = (selector) =>
    [...element.querySelectorAll(selector)]
      .map((node) => node.getBoundingClientRect())
      .filter((box) => box.width);
  const overlap = (a, b) =>
    Math.min(a.right, b.right) - Math.max(a.left, b.left) > -2 &&
    Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
  // The boxes of slanted tick labels overlap, though Plotly keeps their letters apart.
  const upright = 'text:not([transform*="rotate(-45"])';
  const [[frame], labels, plots] = [".main-svg", upright, ".nsewdrag"].map(measure);
  const faultyLabels = labels.filter(
    (label, index) =>
      label.left < frame.left - 1 ||
      label.right > frame.right + 1 ||
      labels.some((other, otherIndex) => otherIndex < index && overlap(label, other)),
  );
  return faultyLabels.length + plots.filter((plot) => plot.width < MIN_PLOT_WIDTH).length;
}

async function drawAtWidth(element, width, isNarrow) {
  // Parsed for each drawing, since Plotly mutates it.
  const figure = JSON.parse(element.parentElement.nextElementSibling.textContent);
  const layout = buildLayout(figure, width, isNarrow);
  const config = { ...figure.config, displayModeBar: isNarrow ? false : "hover" };
  element.style.cssText = `--width: ${width}px; --ratio: ${width / layout.height}`;
  await Plotly.newPlot(element, { ...figure, layout, config });
  for (const svg of element.querySelectorAll(".main-svg")) {
    svg.setAttribute("viewBox", `0 0 ${width} ${layout.height}`);
  }
}

// Draws at the available width, or as much wider as it takes to separate the labels.
async function drawFigure(element) {
  pendingFigures.delete(element);
  const availableWidth = element.parentElement.clientWidth;
  if (Number(element.dataset.availableWidth) === availableWidth) return;
  const isNarrow = availableWidth < NARROW_WIDTH;
  let best = { faultCount: Infinity };
  let width = availableWidth;
  for (; ; width = Math.round(1.2 * width) + 1) {
    await drawAtWidth(element, width, isNarrow);
    const faultCount = countLayoutFaults(element);
    if (faultCount < best.faultCount) best = { faultCount, width };
    if (!faultCount || width >= MAX_FIGURE_WIDTH) break;
  }
  if (best.width !== width) await drawAtWidth(element, best.width, isNarrow);
  element.dataset.availableWidth = availableWidth;
  markOverflow(element.parentElement);
}

// One figure for each task, the nearest to the viewport first, so that the page stays responsive.
async function drawPendingFigures() {
  const getDistance = (element) => Math.abs(element.getBoundingClientRect().top - innerHeight / 3);
  while (pendingFigures.size) {
    const nearest = [...pendingFigures].reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a));
    await drawFigure(nearest).catch(console.error);
    await new Promise((resolve) => setTimeout(resolve));
  }
}

function markOverflow(scroller) {
  scroller.classList.toggle("overflowing", scroller.scrollWidth > scroller.clientWidth + 1);
}

// Columns are counted from the right, since the row labels on the left can span several rows.
function markTextColumns(table) {
  const rows = [...table.rows].map((row) => [...row.cells].reverse());
  for (const index of rows[0]?.keys() ?? []) {
    const cells = rows.map((row) => row[index]).filter(Boolean);
    const values = cells.filter((cell) => cell.tagName === "TD").map((cell) => cell.textContent);
    if (!values.some((value) => /^[^\d]*\p{L}{2}|\p{L}{4}/u.test(value.replace(/NaN|inf/, "")))) continue;
    const isLong = values.some((value) => value.length > 30);
    cells.forEach((cell) => cell.classList.add(isLong ? "long-text" : "text"));
  }
}

function markCurrentChapter(entries) {
  for (const { target, isIntersecting } of entries) {
    document.querySelector(`.sidebar [href="#${CSS.escape(target.id)}"]`).classList.toggle("current", isIntersecting);
  }
}

function prepareToPrint() {
  pendingFigures.forEach(drawFigure);
  for (const box of document.querySelectorAll(":not(figure) > .scroller, .math.block")) {
    box.style.width = `${PRINT_WIDTH}px`;
    box.style.setProperty("--print-zoom", (PRINT_WIDTH / box.scrollWidth) ** 1.05);
    box.style.width = "";
  }
}

for (const table of document.querySelectorAll(".prose table")) {
  const scroller = Object.assign(document.createElement("div"), { className: "scroller" });
  table.replaceWith(scroller);
  scroller.append(table);
}
document.querySelectorAll(".scroller table").forEach(markTextColumns);
const observer = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    requestAnimationFrame(() => markOverflow(target));
    target.querySelectorAll(".figure").forEach((element) => pendingFigures.add(element));
  }
  drawing = drawing.then(drawPendingFigures);
});
document.querySelectorAll(".scroller").forEach((scroller) => observer.observe(scroller));
const chapterObserver = new IntersectionObserver(markCurrentChapter, { rootMargin: "-20% 0px -80%" });
document.querySelectorAll("main > article").forEach((article) => chapterObserver.observe(article));
addEventListener("beforeprint", prepareToPrint);
