// Element builders and number formats. Strings become text nodes, so no name can act as markup.

function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

function createElement(tag, attributes = {}, ...children) {
  return fillElement(document.createElement(tag), attributes, children);
}

function createShape(tag, attributes = {}, ...children) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return fillElement(shape, attributes, children);
}

/** Returns a row with `label` and `value` on a bar that is filled up to `percentage`. */
function createMeter({ label, value, percentage, group, tag = "div", attributes = {} }) {
  return createElement(
    tag,
    { class: `meter ${group}`, style: `--fill: ${percentage ?? 0}%`, title: label, ...attributes },
    createElement("span", {}, label),
    createElement("b", {}, value),
  );
}

/** Like `replaceChildren`, but the keyboard focus stays on the child at its index. */
function replaceChildren(parent, children) {
  const focusedIndex = [...parent.children].indexOf(parent.getRootNode().activeElement);
  parent.replaceChildren(...children);
  parent.children[focusedIndex]?.focus({ preventScroll: true });
}

const isEqual = (first, second) => JSON.stringify(first) === JSON.stringify(second);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const formatRate = (rate) => (rate === null ? "–" : `${rate.toFixed(1)}%`);
const formatScore = (score, digits = 3) => String(Number(score.toPrecision(digits)));
const formatTarget = (fp) => formatScore(100 * fp, 6);
const formatCount = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Returns the index of the first of `values` that is nearest to `value`. */
function findNearestIndex(values, value) {
  const distances = values.map((candidate) => Math.abs(candidate - value));
  return distances.indexOf(Math.min(...distances));
}
