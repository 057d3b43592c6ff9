// The controls' event handlers. Each only updates the view's state.

/** Selects the typed target, or the nearest one that can be shown. */
function applyTypedTarget(view) {
  const { run, elements, kernel } = view;
  const typed = Number((elements.target.valueAsNumber / 100).toPrecision(10));
  if (Number.isNaN(typed)) return view.update({});
  const { targets } = run.bundles[0];
  const nearest = targets[findNearestIndex(targets, typed)];
  const isOffered = formatTarget(nearest) === formatTarget(typed);
  const isComputable = kernel.isConnected && run.lowestFp <= typed && typed < 1;
  const notice = `The nearest available target to ${formatTarget(typed)}% is ${formatTarget(nearest)}%.`;
  if (isOffered || isComputable) view.setTarget(isOffered ? nearest : typed);
  else view.setTarget(nearest, notice);
}

/** Selects the histogram of `measure` for one surrogate: the selected one, or else the default. */
function showSurrogateScore(view, measure) {
  const { run, state } = view;
  view.select({
    detector: run.detectors.find((detector) => detector.measure === measure).name,
    ensemble: isSingle(state.ensemble) ? state.ensemble : run.defaultEnsemble,
    isEditingEnsemble: false,
  });
}

function bindControls(view) {
  const { elements } = view;
  const bindSelect = (name, handler) =>
    elements[name].addEventListener("change", ({ target }) =>
      handler(target.choices[target.selectedIndex].value),
    );
  const selectEnsemble = (ensemble, changes) =>
    view.select({ ensemble: { ...ensemble, ...changes } });

  for (const name of ["detector", "label", "protocol"]) {
    bindSelect(name, (value) => view.select({ [name]: value }));
  }
  bindSelect("run", (name) => view.requestRun(name));
  bindSelect("space", (space) =>
    selectEnsemble(view.state.ensemble ?? view.run.defaultEnsemble, { space }),
  );
  bindSelect("votes", (votes) => selectEnsemble(view.state.ensemble, { votes }));
  bindSelect("surrogate", (value) => {
    const shown = getShownEnsemble(view);
    const ensemble = value === "edit" ? shown : value && { ...shown, surrogates: value, votes: 1 };
    view.select({ ensemble, isEditingEnsemble: value === "edit" });
  });
  bindSelect("attack", (value) => {
    const isEditingAttacks = value === "edit";
    view.select({ attacks: isEditingAttacks ? view.state.attacks : value, isEditingAttacks });
  });
  bindSelect("method", (method) =>
    view.update({ method, strength: view.run.playground.sliders[method].default }),
  );
  for (const name of ["strength", "imageIndex"]) {
    elements[name].oninput = ({ target }) => view.update({ [name]: target.valueAsNumber });
  }

  elements.threshold.oninput = ({ target }) =>
    view.setTarget(view.run.bundles[0].targets.at(-1 - target.valueAsNumber));
  elements.target.oninput =
    elements.target.onchange =
    elements.target.onblur =
      ({ type }) => {
        const wasTyping = view.isTypingTarget;
        view.isTypingTarget = type === "input";
        if (view.isTypingTarget || wasTyping) applyTypedTarget(view);
      };
  elements.isLog.onchange = ({ target }) => view.update({ isLog: target.checked });
  elements.nextPage.onclick = () => view.update({ page: view.state.page + 1 });
  elements.resample.onclick = () => view.update({ seed: view.state.seed + 1, page: 0 });
  elements.showTuned.onclick = () => view.select({ ensemble: null, isEditingEnsemble: false });
  for (const [name, listing] of Object.entries(LISTINGS)) {
    elements[name].onclick = () => view.update({ listing, page: 0 });
  }
  for (const [name, measure] of Object.entries(SHORTCUTS)) {
    elements[name].onclick = () => showSurrogateScore(view, measure);
  }
  for (const button of elements.tabs.children) {
    button.onclick = () => view.update({ tab: button.dataset.tab });
  }
}
