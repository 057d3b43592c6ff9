// The Certified radius tab: each deployed detector's worst case, as the run's tables have it.

const CURVE_STYLES = ["clean", "successful dashed", "failed"];

function getWorstCaseReply({ run, state }) {
  if (!run.worstCase) return { error: "This run has saved no certified radii." };
  const rows = run.worstCase.classes[state.label ?? "all"];
  return rows
    ? { result: rows }
    : { error: "No test image of this class is classified correctly." };
}

function drawRadiusCurves(rows, width) {
  const maxLevel = Math.max(5, ...rows.map(({ curve }) => curve.length));
  // Radii are integers, so a curve is level from one integer up to and including the next.
  const listSteps = (curve) =>
    curve.flatMap((rate, index) => [
      [index, rate],
      [index + 1, rate],
    ]);
  const ticks = listTicks(0, maxLevel, Math.min(maxLevel, width / 60));
  return drawCurves({
    width,
    height: 320,
    x: { title: "L∞ radius (in 1/255)", ticks, range: [0, maxLevel], transform: Number },
    yTitle: "images certified to at least this radius (%)",
    curves: rows.map(({ curve }, index) => ({
      points: listSteps(curve),
      style: CURVE_STYLES[index],
    })),
  });
}

function createWorstCaseRow(row) {
  const createCell = (column) => {
    const count = formatCount(row[`n_${column}`] ?? 0, "image");
    return createElement("td", { title: count }, formatRate(row[column]));
  };
  const name = createElement("th", { scope: "row" }, row.detector);
  return createElement(
    "tr",
    {},
    name,
    createCell("robust_certified"),
    createCell("robust_adaptive"),
  );
}

function drawRadii({ run, elements }, rows) {
  const certifiedRows = rows.filter(({ curve }) => curve);
  const createKey = ({ detector }, index) =>
    createElement("span", { class: `key ${CURVE_STYLES[index]}` }, detector);
  const keys = certifiedRows.map(createKey);
  elements.radiusLegend.replaceChildren(
    ...(keys.length ? keys : ["No detector certifies an image."]),
  );
  elements.radiusChart.replaceChildren(
    drawRadiusCurves(certifiedRows, measureChart(elements.radiusChart)),
  );
  elements.deployedTarget.textContent = formatTarget(run.fp);
  elements.budget.textContent = run.worstCase.levels;
  const sortedRows = [...rows].sort(
    (first, second) =>
      second.robust_certified - first.robust_certified ||
      second.robust_adaptive - first.robust_adaptive,
  );
  elements.worstCaseRows.replaceChildren(...sortedRows.map(createWorstCaseRow));
}
