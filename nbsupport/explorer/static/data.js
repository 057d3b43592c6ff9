// Decodes what encoding.py wrote, and looks up what bundles.py computed. No rate is computed here.

const GROUPS = ["clean", "successful", "failed"];

function decompressText(base64) {
  const characters = atob(base64);
  const bytes = new Uint8Array(characters.length).map((_, index) => characters.charCodeAt(index));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate")));
}

const decodeJson = (base64) => decompressText(base64).json();

/** Returns a function from the leading indices of an encoded array to its last axis. */
async function decodeIntegers({ shape, isIncreasing, data }) {
  const bytes = new Uint8Array(await decompressText(data).arrayBuffer());
  const size = shape.reduce((product, length) => product * length);
  const rowLength = shape.at(-1);
  return (...indices) => {
    const rowIndex = indices.reduce((offset, index, axis) => offset * shape[axis] + index, 0);
    let previous = 0;
    return Array.from({ length: rowLength }, (_, column) => {
      let value = isIncreasing ? previous : 0;
      for (let plane = 0; plane * size < bytes.length; plane++) {
        value += bytes[plane * size + rowIndex * rowLength + column] * 256 ** plane;
      }
      return (previous = value);
    });
  };
}

async function decodeArrays(table) {
  const decodeEntry = async ([name, array]) => [name, await decodeIntegers(array)];
  return Object.fromEntries(await Promise.all(Object.entries(table.arrays).map(decodeEntry)));
}

const getMeasure = (run, detector) => run.detectors.find(({ name }) => name === detector).measure;

/** Returns the selected surrogates, or null for the detector's tuned rule. */
const getEnsemble = (run, state) => (getMeasure(run, state.detector) ? state.ensemble : null);

function findTable(bundle, detector, ensemble, protocol) {
  return bundle.tables.find(
    (table) =>
      table.detector === detector &&
      table.protocol === protocol &&
      isEqual(table.isTuned ? null : table.ensemble, ensemble),
  );
}

const findAttackSet = (bundle, attacks) =>
  bundle.attackSets.findIndex((set) => isEqual(set, attacks));

/** Returns whether `bundle` has the rates and the images that `state` selects. */
function coversState(bundle, run, state) {
  const focus = [state.attacks, state.label, state.seed];
  return (
    (bundle.focus ? isEqual(bundle.focus, focus) : state.seed === 0) &&
    findTable(bundle, state.detector, getEnsemble(run, state), state.protocol) &&
    findAttackSet(bundle, state.attacks) >= 0 &&
    bundle.labels.includes(state.label) &&
    bundle.targets.includes(state.fp)
  );
}

/** The figures that `bundle` holds for `state`. */
class Lookup {
  static async load(bundle, run, state) {
    const table = findTable(bundle, state.detector, getEnsemble(run, state), state.protocol);
    return new Lookup(bundle, table, await decodeArrays(table), state);
  }

  constructor(bundle, table, arrays, state) {
    Object.assign(this, { bundle, table, arrays, state });
    this.labelIndex = bundle.labels.indexOf(state.label);
    this.targetIndex = bundle.targets.indexOf(state.fp);
    this.threshold = table.thresholds[this.targetIndex];
    this.thresholdInterval = table.thresholdIntervals[this.targetIndex];
  }

  /** Returns a group's image `count`, its `counts` by interval, and its `rates` by target. */
  getGroup(group, attacks = this.state.attacks) {
    const indices = [group === "clean" ? 0 : findAttackSet(this.bundle, attacks), this.labelIndex];
    const counts = this.arrays[`${group}Counts`](...indices);
    const count = counts.reduce((total, value) => total + value);
    const rates = this.arrays[`${group}Rates`](...indices).map((tenths) => tenths / 10);
    return { count, counts, rates, rate: count ? rates[this.targetIndex] : null };
  }

  /** Returns the harmonic rate, which bundles have only for all classes together. */
  getHarmonicRate() {
    if (this.state.label !== null || !this.getGroup("successful").count) return null;
    const setIndex = findAttackSet(this.bundle, this.state.attacks);
    return this.arrays.harmonicRates(setIndex, this.labelIndex)[this.targetIndex] / 10;
  }

  /** Returns the histogram bar of an interval. The threshold divides its bin into two bars. */
  getBar(interval) {
    return { bin: this.table.intervalBins[interval], isAbove: interval > this.thresholdInterval };
  }

  /** Returns the bundle's images that belong to the selection, each with its score and decision. */
  listCards() {
    const { attacks, detector, label, protocol } = this.state;
    const intervals = this.arrays.cardIntervals();
    const firstTargets = this.arrays.cardFirstTargets();
    const isSelected = (card) =>
      card.group === "clean"
        ? protocol === "deployed" || card.outcome === "correct"
        : attacks.includes(card.attack) && [null, detector].includes(card.against);
    return this.bundle.cards
      .map((card, index) => ({
        ...card,
        index,
        group: card.attack === "clean" ? "clean" : card.outcome,
        score: this.table.cardScores[index],
        bar: this.getBar(intervals[index]),
        isFlagged: firstTargets[index] <= this.targetIndex,
      }))
      .filter((card) => isSelected(card) && [null, card.label].includes(label));
  }
}
