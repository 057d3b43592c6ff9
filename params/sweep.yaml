# For `nbsupport sweep`: two data sets, two networks and three seeds. Each key of the grid is a
# setting, and the other settings are shared. Without `detectors`, all of them are run.
settings:
  name: sweep
  parts: {training: 8000, attacker: 0, rest: 1000}
  training: {epochs: 4, flip: false}
  attacks: {only: [CW, DeepFool, FGSM-0.1, PGD-0.1, SmallPGD-8/255, ConfidentCW-5]}
  surrogates: {spaces: [pca64]}
  sweep:
    detectors: [distance_deviation, confidence_drop, max_softmax, sieve_gaussian, fused]
    grid:
      data: [fashion_sample, mnist]
      model:
        - {architecture: simplenet, depth: 5, width: 8}
        - {architecture: densenet, depth: 7, width: 8}
      seed: [0, 1, 2]
