// The Scores tab: the rates, the histograms, the ROC curve and each attack's rate.

const SINGLE_SURROGATE_SCORES = {
  distance: { title: "d_score histogram", scoreName: "d_score" },
  confidence: { title: "Confidence histogram", scoreName: "1 − confidence" },
};

function getTitles(run, { detector, ensemble }) {
  if (!ensemble) return { title: `Score histogram of ${detector}`, scoreName: "score" };
  const { space, surrogates, votes } = ensemble;
  const names = isSingle(ensemble) && SINGLE_SURROGATE_SCORES[getMeasure(run, detector)];
  const voteCount = isSingle(ensemble) ? "" : ` (${formatCount(votes, "vote")})`;
  return {
    title: `${names?.title ?? "Score histogram"} of ${surrogates.join(" + ")} on ${space}${voteCount}`,
    scoreName: names?.scoreName ?? "score",
  };
}

/** Returns the sentences that the figure needs to be read correctly. */
function listNotes(run, lookup) {
  const { table, state, targetIndex } = lookup;
  const isFixed = table.thresholds.every((threshold) => threshold === lookup.threshold);
  const measure = getMeasure(run, state.detector);
  const hasMemberThresholds =
    state.protocol === "paper" && measure in SINGLE_SURROGATE_SCORES && !isSingle(table.ensemble);
  const isAdaptive = state.attacks.includes(run.adaptiveAttack);
  return [
    `Rule: ${table.rule}, at a target of ${formatTarget(state.fp)}%.`,
    measure === "prediction" &&
      "A score above 1 is a label mismatch, and the CNN's confidence breaks ties.",
    isFixed && "Its threshold is the same at every target.",
    hasMemberThresholds && "Each member has its own threshold, so the vote may miss the target.",
    table.hasClassThresholds[targetIndex] &&
      "Some predicted classes have a higher threshold, so some images right of the line pass.",
    isAdaptive &&
      `The adaptive examples are the closest found, at any ε, that evade ${state.detector} as deployed.`,
    !lookup.getGroup("successful").count && "This selection has no successful attack.",
  ].filter(Boolean);
}

function drawRates({ elements }, lookup) {
  elements.sae.value = formatRate(lookup.getGroup("successful").rate);
  elements.fae.value = formatRate(lookup.getGroup("failed").rate);
  elements.fp.value = formatRate(lookup.getGroup("clean").rate);
  elements.harmonic.value = formatRate(lookup.getHarmonicRate());
  elements.harmonic.parentElement.hidden = lookup.state.label !== null;
}

/** Draws a bar for each attack of the selection's suite. A click selects it, or its suite again. */
function drawAttackBars(view, lookup) {
  const { attacks } = lookup.state;
  const suite = view.run.suites.find((suite) =>
    attacks.every((name) => suite.attacks.includes(name)),
  );
  const names = suite?.attacks ?? attacks;
  const createBar = (name) => {
    const { count, rate } = lookup.getGroup("successful", [name]);
    const isSelected = attacks.includes(name) && attacks.length < names.length;
    const selection = isEqual(attacks, [name]) ? names : [name];
    const outcome = `${formatRate(rate)} of ${formatCount(count, "successful example")} detected`;
    return createMeter({
      tag: "button",
      label: name,
      value: formatRate(rate),
      percentage: rate,
      group: "successful",
      attributes: {
        title: `${name}: ${count ? outcome : "no successful example"}`,
        "aria-pressed": isSelected,
        click: () => view.select({ attacks: selection, isEditingAttacks: false }),
      },
    });
  };
  replaceChildren(view.elements.attackBars, names.map(createBar));
}

/** Lets the threshold's line be dragged. It stops at the thresholds that the bundle has. */
function bindThresholdDrag(view, lookup, width) {
  const container = view.elements.histogram;
  const { lineX, xToScore } = layOutHistogram(lookup, width);
  const getX = ({ clientX }) => clientX - container.getBoundingClientRect().x;
  container.onpointerdown = (event) => {
    const isOnHandle = event.target.matches(".handle");
    view.isOnThreshold = isOnHandle || Math.abs(getX(event) - lineX) < 5;
    // A bar under the line must still get its click, so there the capture waits for a move.
    if (isOnHandle) container.setPointerCapture(event.pointerId);
  };
  container.onpointermove = (event) => {
    view.isOnThreshold &&= event.buttons > 0;
    if (!view.isOnThreshold) return;
    container.setPointerCapture(event.pointerId);
    const { thresholds } = lookup.table;
    const score = xToScore(getX(event));
    const index = findNearestIndex(thresholds, score);
    if (thresholds[index] !== lookup.threshold) view.setTarget(lookup.bundle.targets[index]);
  };
}

/** Returns {result} with a bundle for the state: an embedded one, or else the kernel's reply. */
function getBundleReply({ run, state, kernel }) {
  const bundle = [...run.bundles, run.lastBundle].find(
    (item) => item && coversState(item, run, state),
  );
  if (bundle) return { result: bundle };
  const { detector, fp, attacks, label, seed } = state;
  const controls = { detector, ...getEnsemble(run, state), fp, attacks, label };
  const reply = kernel.getReply({ action: "buildBundle", run: run.name, controls, seed });
  run.lastBundle = reply.result ?? run.lastBundle;
  return reply;
}

async function drawScores(view, bundle) {
  const { run, state, elements } = view;
  const lookup = await Lookup.load(bundle, run, state);
  if (view.state !== state) return; // a later state is being drawn
  const { title, scoreName } = getTitles(run, lookup.table);
  elements.title.textContent = title;
  elements.notes.textContent = listNotes(run, lookup).join(" ");
  elements.showTuned.hidden = lookup.table.isTuned;
  elements.thresholdValue.value = elements.threshold.ariaValueText = formatScore(lookup.threshold);
  drawRates(view, lookup);

  const width = measureChart(elements.histogram);
  const onSelect = (listing) => view.update({ listing, page: 0 });
  elements.histogram.replaceChildren(drawHistograms(lookup, width, { scoreName, onSelect }));
  bindThresholdDrag(view, lookup, width);
  elements.roc.replaceChildren(drawRocCurve(lookup, measureChart(elements.roc)));
  drawAttackBars(view, lookup);
  drawCards(view, lookup, scoreName);
}
