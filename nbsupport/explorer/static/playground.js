// The Playground tab: the kernel attacks one image, and every detector scores it.

function syncPlaygroundControls({ run, state, elements, kernel }) {
  const { sliders, imageCount } = run.playground;
  setOptions(elements.method, listOptions(Object.keys(sliders)), state.method);
  elements.strengthLabel.textContent = sliders[state.method].label;
  elements.strength.max = sliders[state.method].maximum;
  elements.imageIndex.max = imageCount - 1;
  elements.strength.value = elements.strengthValue.value = state.strength;
  elements.imageIndex.value = elements.imageIndexValue.value = state.imageIndex;
  elements.playgroundControls.disabled = !kernel.isConnected;
}

function getPlaygroundReply({ run, state, kernel }) {
  const controls = {
    method: state.method,
    strength: state.strength,
    image_index: state.imageIndex,
  };
  return kernel.getReply({ action: "attackImage", run: run.name, controls });
}

function drawPlayground({ run, state, elements }, { card, source, isMisclassified, decisions }) {
  const outcome = isMisclassified ? "misclassified" : "classified correctly";
  const heading = `${state.method}: the image is ${outcome}`;
  elements.playgroundCard.replaceChildren(
    createCard(run, card, { heading, sourceUrl: source, predictions: [] }),
  );
  [elements.sourceDecisions, elements.attackedDecisions].forEach((container, column) => {
    const meters = decisions.map(({ detector, columns }) => {
      const { pValue, isFlagged, fraction } = columns[column];
      return createMeter({
        label: detector,
        value: `${isFlagged ? "flagged, " : ""}p = ${pValue.toFixed(3)}`,
        percentage: 100 * fraction,
        group: isFlagged ? "successful" : "clean",
      });
    });
    container.replaceChildren(...meters);
  });
}
