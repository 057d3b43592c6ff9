// The view. All that it shows is drawn by `render`, from one immutable `state`.

const TABS = {
  scores: { getReply: getBundleReply, draw: drawScores },
  radius: { getReply: getWorstCaseReply, draw: drawRadii },
  playground: { getReply: getPlaygroundReply, draw: drawPlayground },
};

function createOpeningState(run) {
  const { ensemble, attacks } = run.selection;
  const [method, slider] = Object.entries(run.playground.sliders)[0];
  return {
    ...run.selection,
    isEditingEnsemble: ensemble?.surrogates.length > 1,
    isEditingAttacks: findAttackSet(run.bundles[0], attacks) < 0,
    tab: "scores",
    isLog: true,
    listing: LISTINGS.falseNegatives,
    page: 0,
    seed: 0, // of the sample of images
    method,
    strength: slider.default,
    imageIndex: 0,
    notice: "",
  };
}

class View {
  /** The name of a run that the kernel is opening. */
  requestedRun = null;
  isTypingTarget = false;
  /** Whether the pointer was pressed on the threshold's line, and is still down. */
  isOnThreshold = false;

  constructor(root, run, channelId) {
    const namedElements = [...root.querySelectorAll("[id]")].map((element) => [
      element.id,
      element,
    ]);
    this.elements = Object.fromEntries(namedElements);
    this.run = run;
    this.state = createOpeningState(run);
    this.kernel = new Kernel(channelId, () => this.render());
    bindControls(this);
    let drawnWidth = null;
    new ResizeObserver(([{ contentRect }]) => {
      // Deferred, since drawing changes the observed height.
      if (contentRect.width !== drawnWidth) setTimeout(() => this.render());
      drawnWidth = contentRect.width;
    }).observe(this.elements.view);
  }

  update(changes) {
    this.state = { ...this.state, notice: "", ...changes };
    this.kernel.clearErrors();
    this.render();
  }

  /** Updates what the histograms show, which ends the selection of one of their bars. */
  select(changes) {
    const listing = this.state.listing.bar ? LISTINGS.falseNegatives : this.state.listing;
    this.update({ listing, page: 0, seed: 0, ...changes });
  }

  setTarget(fp, notice = "") {
    this.select({ fp, notice, seed: this.state.seed });
  }

  requestRun(name) {
    this.requestedRun = name === this.run.name ? null : name;
    this.update({});
  }

  /** Replaces the run and the state together, once the kernel has answered. */
  #openRequestedRun() {
    const { result, error } = this.kernel.getReply({ action: "openRun", run: this.requestedRun });
    if (result) {
      this.run = result;
      this.state = { ...createOpeningState(result), tab: this.state.tab };
    } else if (error) {
      this.state = { ...this.state, notice: `${this.requestedRun} cannot be opened. ${error}` };
    }
    if (result || error) this.requestedRun = null;
  }

  async render() {
    if (this.requestedRun) this.#openRequestedRun();
    const { elements, state } = this;
    syncControls(this);
    syncPlaygroundControls(this);
    elements.view.dataset.tab = state.tab;
    for (const button of elements.tabs.children)
      button.ariaPressed = button.dataset.tab === state.tab;

    const { getReply, draw } = TABS[state.tab];
    const { result, error, isPending } = this.requestedRun ? { isPending: true } : getReply(this);
    elements.status.textContent = isPending ? "Waiting for the kernel…" : (error ?? state.notice);
    elements.results.hidden = Boolean(error);
    elements.results.ariaBusy = true;
    elements.results.classList.toggle("stale", Boolean(isPending));
    if (result) await draw(this, result);
    if (this.state === state) elements.results.ariaBusy = Boolean(isPending);
  }
}

/** Replaces the still in `host`. A shadow root keeps the page's styles and ids apart from it. */
async function startView(host, channelId, encodedPayload) {
  const { markup, colours, run } = await decodeJson(encodedPayload);
  const root = host.attachShadow({ mode: "open" });
  root.innerHTML = markup;
  for (const group of GROUPS) host.style.setProperty(`--${group}`, colours[group]);
  // Otherwise JupyterLab takes a typed 1 for its shortcut that turns a cell into a heading.
  host.dataset.lmSuppressShortcuts = "true";
  await new View(root, run, channelId).render();
}
