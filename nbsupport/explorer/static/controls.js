// Sets the controls from the view's state, so that none holds a value of its own.

const LISTINGS = {
  falseNegatives: { group: "successful", isFlagged: false },
  truePositives: { group: "successful", isFlagged: true },
  falsePositives: { group: "clean", isFlagged: true },
  trueNegatives: { group: "clean", isFlagged: false },
};
const SHORTCUTS = { showDistance: "distance", showConfidence: "confidence" };

/** Sets the options of `select`: each has a `value`, and may have `text`, `group`, `isDisabled`. */
function setOptions(select, options, selectedValue) {
  // Rebuilding a list would close it under the pointer.
  if (!isEqual(select.choices, options)) {
    select.choices = options;
    select.replaceChildren();
    for (const { value, text = value, group, isDisabled = false } of options) {
      if (group && select.lastChild?.label !== group) {
        select.append(createElement("optgroup", { label: group }));
      }
      const option = Object.assign(new Option(text), { disabled: isDisabled });
      (group ? select.lastChild : select).append(option);
    }
  }
  select.selectedIndex = options.findIndex(({ value }) => isEqual(value, selectedValue));
}

const isSingle = (ensemble) => ensemble?.surrogates.length === 1;
const listOptions = (names) => names.map((value) => ({ value }));

/** Returns the option that opens an editor, whose choices only a kernel can evaluate. */
function createEditorOption(text, isConnected) {
  return {
    value: "edit",
    text: isConnected ? text : `${text} (needs a kernel)`,
    isDisabled: !isConnected,
  };
}

function setCheckboxes(container, names, checkedNames, onChange) {
  const createCheckbox = (name) => {
    const isChecked = checkedNames.includes(name);
    const toggledNames = names.filter((other) => checkedNames.includes(other) !== (other === name));
    const input = createElement("input", {
      type: "checkbox",
      change: () => onChange(toggledNames),
    });
    Object.assign(input, { checked: isChecked, disabled: !toggledNames.length });
    return createElement("label", {}, input, name);
  };
  const focused = container.getRootNode().activeElement;
  const focusedIndex = [...container.querySelectorAll("input")].indexOf(focused);
  container.replaceChildren(...names.map(createCheckbox));
  container.querySelectorAll("input")[focusedIndex]?.focus({ preventScroll: true });
}

/** Returns the selected surrogates, or else those of the tuned rule. */
function getShownEnsemble({ run, state }) {
  return state.ensemble ?? findTable(run.bundles[0], state.detector, null, state.protocol).ensemble;
}

function syncEnsembleControls(view) {
  const { run, state, elements, kernel } = view;
  elements.ensembleControls.hidden = !getMeasure(run, state.detector);
  if (elements.ensembleControls.hidden) return;
  const { space, surrogates, votes } = getShownEnsemble(view);
  const options = [
    { value: null, text: "tuned ensemble" },
    ...run.surrogates.map((name) => ({ value: [name], text: name })),
    createEditorOption("own ensemble", kernel.isConnected),
  ];
  setOptions(elements.space, listOptions(run.spaces), space);
  setOptions(
    elements.surrogate,
    options,
    state.isEditingEnsemble ? "edit" : state.ensemble && surrogates,
  );
  setOptions(elements.votes, listOptions(surrogates.map((_, index) => index + 1)), votes);
  setCheckboxes(elements.members, run.surrogates, surrogates, (names) =>
    view.select({ ensemble: { space, surrogates: names, votes: Math.min(votes, names.length) } }),
  );
  elements.ensembleEditor.hidden = !state.isEditingEnsemble;
}

function syncAttackControls(view) {
  const { run, state, elements, kernel } = view;
  const options = run.suites.flatMap(({ name: group, attacks }) => [
    ...(attacks.length > 1 ? [{ value: attacks, text: `${group} suite`, group }] : []),
    ...attacks.map((name) => ({ value: [name], text: name, group })),
  ]);
  options.push(createEditorOption("several attacks", kernel.isConnected));
  setOptions(elements.attack, options, state.isEditingAttacks ? "edit" : state.attacks);
  const names = run.suites.flatMap(({ attacks }) => attacks);
  setCheckboxes(elements.attackEditor, names, state.attacks, (attacks) => view.select({ attacks }));
  elements.attackEditor.hidden = !state.isEditingAttacks;
}

function syncControls(view) {
  const { run, state, elements, kernel } = view;
  setOptions(
    elements.run,
    listOptions(kernel.runNames ?? [run.name]),
    view.requestedRun ?? run.name,
  );
  elements.run.disabled = !kernel.isConnected;
  setOptions(elements.detector, listOptions(run.detectors.map(({ name }) => name)), state.detector);
  syncEnsembleControls(view);
  syncAttackControls(view);
  const classOptions = run.classNames
    .map((text, value) => ({ value, text }))
    .filter(
      ({ value }) =>
        kernel.isConnected || value === state.label || run.bundles[0].labels.includes(value),
    );
  setOptions(elements.label, [{ value: null, text: "all classes" }, ...classOptions], state.label);
  const protocols = [
    { value: "deployed", text: "all (as deployed)" },
    { value: "paper", text: "correct only (paper)" },
  ];
  setOptions(elements.protocol, protocols, state.protocol);

  // A higher target is a lower threshold, so the slider runs through the targets backwards.
  const { targets } = run.bundles[0];
  elements.threshold.max = targets.length - 1;
  elements.threshold.value = targets.length - 1 - findNearestIndex(targets, state.fp);
  if (!view.isTypingTarget) elements.target.value = formatTarget(state.fp);
  elements.isLog.checked = state.isLog;
  for (const [name, listing] of Object.entries(LISTINGS)) {
    elements[name].ariaPressed = isEqual(listing, state.listing);
  }
  for (const [name, measure] of Object.entries(SHORTCUTS)) {
    elements[name].hidden = !run.detectors.some((detector) => detector.measure === measure);
    elements[name].ariaPressed =
      getMeasure(run, state.detector) === measure && isSingle(state.ensemble);
  }
  elements.resample.hidden = !kernel.isConnected;
}
