// The histograms and the line charts, as SVG. They take their colours from view.css.

const GROUP_NAMES = { clean: "clean", successful: "successful attacks", failed: "failed attacks" };
const HISTOGRAM = { left: 40, right: 12, top: 20, rowHeight: 82, barHeight: 58, bottom: 38 };

function createScale([low, high], [start, end]) {
  return (value) => start + ((value - low) / (high - low)) * (end - start);
}

/** Lists about `count` round values from `low` to `high`. */
function listTicks(low, high, count) {
  const minStep = (high - low) / count;
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = [1, 2, 5, 10].map((factor) => factor * magnitude).find((size) => size >= minStep);
  const first = Math.ceil(low / step - 1e-6);
  const length = Math.floor(high / step + 1e-6) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

function createChart(width, height, label, shapes) {
  const attributes = { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label };
  return createShape("svg", attributes, shapes.flat(2));
}

const createText = (x, y, text, style) => createShape("text", { x, y, class: style }, text);
const createLine = (x1, y1, x2, y2, style) => createShape("line", { x1, y1, x2, y2, class: style });

/** Returns the pixel positions of the scores, the bars and the threshold, at this `width`. */
function layOutHistogram(lookup, width) {
  const { table, bundle, thresholdInterval } = lookup;
  const extent = [HISTOGRAM.left, width - HISTOGRAM.right];
  const scoreToX = createScale(table.range, extent);
  const binToX = createScale([0, bundle.binCount], extent);
  // Tied scores may lie a hair above the threshold, so both parts of its bin keep some width.
  const [lastBin, nextBin] = table.intervalBins.slice(thresholdInterval);
  const limits = lastBin === nextBin ? [0.35, 0.65] : [1, 1];
  const lineX = clamp(scoreToX(lookup.threshold), ...limits.map((part) => binToX(lastBin + part)));
  const getBarExtent = ({ bin, isAbove }) =>
    [binToX(bin), binToX(bin + 1)].map((x) => (isAbove ? Math.max : Math.min)(x, lineX));
  return { extent, scoreToX, xToScore: createScale(extent, table.range), lineX, getBarExtent };
}

/** Joins the `counts` of the intervals into bars, and leaves out the empty ones. */
function listBars(lookup, counts) {
  const bars = [];
  counts.forEach((count, interval) => {
    const bar = lookup.getBar(interval);
    if (isEqual(bars.at(-1)?.bar, bar)) bars.at(-1).count += count;
    else bars.push({ bar, count });
  });
  return bars.filter(({ count }) => count);
}

function describeBar(lookup, { bin, isAbove }, scoreName) {
  const { binCount } = lookup.bundle;
  const binToScore = createScale([0, binCount], lookup.table.range);
  const [low, high] = [bin, bin + 1].map((edge) =>
    formatScore((isAbove ? Math.max : Math.min)(binToScore(edge), lookup.threshold)),
  );
  if (bin === binCount - 1 && isAbove) return `${scoreName} above ${low}`;
  return bin === 0 && !isAbove ? `${scoreName} up to ${high}` : `${scoreName} ${low} to ${high}`;
}

function drawHistogramRow(lookup, layout, group, baseline, { scoreName, onSelect }) {
  const { count: total, counts } = lookup.getGroup(group);
  const { isLog, listing } = lookup.state;
  const [left, right] = layout.extent;
  const bars = listBars(lookup, counts);
  const maxCount = Math.max(1, ...bars.map(({ count }) => count));
  const transform = isLog ? Math.log1p : Number;
  const getHeight = (count) => (HISTOGRAM.barHeight * transform(count)) / transform(maxCount);
  const decades = Array.from(String(maxCount), (_, exponent) => 10 ** exponent);
  const ticks = isLog
    ? decades.slice(-4)
    : listTicks(1, maxCount + 0.5, 3).filter(Number.isInteger);

  const drawBar = ({ bar, count }) => {
    const [start, end] = layout.getBarExtent(bar);
    const height = Math.max(getHeight(count), 1);
    const side = bar.isAbove ? "above" : "below";
    const selection = isEqual(listing, { group, bar }) ? "selected" : "";
    const description = `${formatCount(count, "image")} with ${describeBar(lookup, bar, scoreName)}`;
    const box = { x: start + 0.4, y: baseline - height, width: end - start - 0.8, height };
    return createShape(
      "rect",
      { ...box, class: `bar ${group} ${side} ${selection}`, click: () => onSelect({ group, bar }) },
      createShape("title", {}, `${GROUP_NAMES[group]}: ${description}`),
    );
  };
  const heading = `${GROUP_NAMES[group]} (${total.toLocaleString("en")})`;
  return [
    ...(total ? ticks : []).map((tick) => [
      createLine(left, baseline - getHeight(tick), right, baseline - getHeight(tick), "grid"),
      createText(left - 5, baseline - getHeight(tick) + 3, tick.toLocaleString("en"), "tick end"),
    ]),
    bars.map(drawBar),
    createLine(left, baseline, right, baseline, "axis"),
    createLine(layout.lineX, baseline, layout.lineX, baseline - HISTOGRAM.barHeight, "threshold"),
    createText(left, baseline - HISTOGRAM.barHeight - 6, heading, `heading ${group}`),
  ];
}

/** Draws the image counts of each group by score, in three rows under one threshold. */
function drawHistograms(lookup, width, options) {
  const layout = layOutHistogram(lookup, width);
  const { lineX, extent } = layout;
  const { top, rowHeight, bottom } = HISTOGRAM;
  const axisY = top + GROUPS.length * rowHeight;
  const ticks = listTicks(...lookup.table.range, width / 75);
  const label = `threshold ${formatScore(lookup.threshold)}`;
  return createChart(width, axisY + bottom, `Histograms of ${options.scoreName}, with ${label}`, [
    createShape("path", { d: `M${lineX} ${top}H${extent[1]}V${axisY}H${lineX}z`, class: "zone" }),
    createShape("path", { d: `M${lineX} 0V${axisY}`, class: "handle" }),
    ...GROUPS.map((group, row) =>
      drawHistogramRow(lookup, layout, group, top + (row + 1) * rowHeight, options),
    ),
    createText(clamp(lineX, 65, width - 65), top - 7, `‹ ${label} ›`, "handle middle"),
    ticks.map((tick) =>
      createText(layout.scoreToX(tick), axisY + 14, formatScore(tick, 6), "tick middle"),
    ),
    createText(width / 2, axisY + 32, `${options.scoreName} (flagged right of the line)`, "middle"),
  ]);
}

/**
 * Draws percentages against `x`, an axis with a `title`, `ticks`, a `range` and a `transform`.
 * Each of `curves` has `points` and a `style`. `marker` is one highlighted point.
 */
function drawCurves({ width, height, x, yTitle, curves, marker }) {
  const [left, right, top, bottom] = [32, width - 12, 28, height - HISTOGRAM.bottom];
  const scale = createScale(x.range.map(x.transform), [left, right]);
  const toX = (value) => scale(x.transform(clamp(value, ...x.range)));
  const toY = createScale([0, 100], [bottom, top]);
  const drawCurve = ({ points, style }) => {
    const coordinates = points.map(([value, rate]) => `${toX(value)},${toY(rate)}`).join(" ");
    return createShape("polyline", { points: coordinates, class: `curve ${style}` });
  };
  return createChart(width, height, `${yTitle} against ${x.title}`, [
    [0, 25, 50, 75, 100].map((tick) => [
      createLine(left, toY(tick), right, toY(tick), tick ? "grid" : "axis"),
      createText(left - 5, toY(tick) + 3, String(tick), "tick end"),
    ]),
    x.ticks.map((tick) => [
      createLine(toX(tick), top, toX(tick), bottom, "grid"),
      createText(toX(tick), bottom + 14, String(tick), "tick middle"),
    ]),
    curves.map(drawCurve),
    marker && createShape("circle", { cx: toX(marker[0]), cy: toY(marker[1]), r: 5 }),
    createText(4, 13, yTitle, "start"),
    createText((left + right) / 2, bottom + 32, x.title, "middle"),
  ]);
}

function drawRocCurve(lookup, width) {
  const [clean, successful] = [lookup.getGroup("clean"), lookup.getGroup("successful")];
  const hasCurve = clean.count > 0 && successful.count > 0;
  const points = clean.rates.map((fp, index) => [fp, successful.rates[index]]);
  const range = [0.1, 100];
  return drawCurves({
    width,
    height: HISTOGRAM.top + GROUPS.length * HISTOGRAM.rowHeight + HISTOGRAM.bottom,
    x: { title: "FP (%, log scale)", ticks: [0.1, 1, 10, 100], range, transform: Math.log },
    yTitle: "SAE (%)",
    curves: hasCurve ? [{ points, style: "successful" }] : [],
    marker: hasCurve && points[lookup.targetIndex],
  });
}

/** Returns the width to draw at. A hidden container has none, and scales its chart when shown. */
const measureChart = (container) => container.clientWidth || 400;
