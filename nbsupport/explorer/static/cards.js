// The cards: an image, its source and perturbation, and what each model makes of it.

const PAGE_SIZE = 4;

function createImage(url, caption) {
  const image = createElement("img", { src: url, alt: caption });
  return createElement("figure", {}, image, createElement("figcaption", {}, caption));
}

/** `predictions` are [model, class index, percentage]. `notes` follow the true class. */
function createCard(run, card, { heading, badge, sourceUrl, predictions, notes = [] }) {
  const images = [createImage(sourceUrl, "source")];
  if (card.attacked) {
    images.push(createImage(card.attacked, "attacked"));
    images.push(createImage(card.perturbation, "perturbation"));
  }
  const cnnPredictions = card.topClasses.map((prediction) => ["CNN", ...prediction]);
  const meters = [...cnnPredictions, ...predictions].map(([model, classIndex, percentage]) =>
    createMeter({
      label: `${model}: ${run.classNames[classIndex]}`,
      value: `${classIndex === card.label ? "✓ " : ""}${percentage}%`,
      percentage,
      group: classIndex === card.label ? "clean" : "successful",
    }),
  );
  const norm = card.attacked && `L∞ ${card.levels}/255`;
  const details = [`true class: ${run.classNames[card.label]}`, norm, ...notes].filter(Boolean);
  return createElement(
    "article",
    { class: "card" },
    createElement("header", {}, createElement("b", {}, heading), badge),
    createElement("p", { class: "note" }, details.join(" · ")),
    createElement("div", { class: "images" }, images),
    createElement("div", { class: "predictions" }, meters),
  );
}

/** Returns whether the selected rule and threshold are those of the saved detector. */
function isDeployed(run, { table, state }) {
  return table.isTuned && state.protocol === "deployed" && state.fp === run.fp;
}

function createScoredCard(run, lookup, card, scoreName) {
  const { bundle, table } = lookup;
  const predictions = (table.ensemble?.surrogates ?? []).map((name) => [
    name,
    ...bundle.predictions[table.ensemble.space][name][card.index][0],
  ]);
  const radius = isDeployed(run, lookup)
    ? run.worstCase?.radii[table.detector]?.[card.source]
    : null;
  const decision = card.isFlagged ? "flagged" : "not flagged";
  return createCard(run, card, {
    heading: card.attack,
    badge: createElement("span", { class: card.isFlagged ? "badge flagged" : "badge" }, decision),
    sourceUrl: bundle.sources[card.source],
    predictions,
    notes: [
      `${scoreName} ${formatScore(card.score)}`,
      card.bar.isAbove && !card.isFlagged && "under its predicted class's threshold",
      Number.isInteger(radius) && `source's certified radius ${radius}/255`,
    ],
  });
}

/** Draws one page of the images that `state.listing` selects: those of a bar, or of a decision. */
function drawCards(view, lookup, scoreName) {
  const { run, elements } = view;
  const { listing, page } = lookup.state;
  const isListed = (card) =>
    card.group === listing.group &&
    (listing.bar ? isEqual(card.bar, listing.bar) : card.isFlagged === listing.isFlagged);
  const getDistance = (card) => Math.abs(card.score - lookup.threshold);
  const cards = lookup.listCards().filter(isListed);
  cards.sort((first, second) => getDistance(first) - getDistance(second));

  const start = PAGE_SIZE * (page % (Math.ceil(cards.length / PAGE_SIZE) || 1));
  const pageCards = cards.slice(start, start + PAGE_SIZE);
  elements.cards.replaceChildren(
    ...pageCards.map((card) => createScoredCard(run, lookup, card, scoreName)),
  );
  const subject = listing.bar
    ? `${GROUP_NAMES[listing.group]}, ${describeBar(lookup, listing.bar, scoreName)}: `
    : "";
  const range = `${start + 1} to ${start + pageCards.length} of a sample of ${cards.length}`;
  elements.cardCaption.textContent =
    subject +
    (cards.length ? `${range}, nearest the threshold first` : "none in the sample of images");
  elements.nextPage.disabled = cards.length <= PAGE_SIZE;
}
