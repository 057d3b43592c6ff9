# A CI gate: it exits with 3 unless the network is accurate and robust enough, with and without the
# detector, overall and in its weakest class. Replace `data` and `model` with yours (see
# docs/own_model.md), and set each bound a few points under what your release reaches.
settings:
  name: gate
  notebooks: ["10"]
  eps: 2/255
  only_detectors: [fused]
  parts: {attacker: 0, tuning: 0, test: 120}
  attacks: {suites: [standard], only: [APGD-Linf]}
  baselines: {robust_surrogate_steps: 300}
  white_box: {images: 120, checks: false}
  swarm: {images: 0}
  expect:
    cnn_only:
      accuracy: {min: 85}
      accuracy/weakest: {min: 55}
      robust_adaptive: {min: 70}
      robust_adaptive/weakest: {min: 10}
    fused:
      fp_all: {max: 8}
      robust_adaptive: {min: 75}
      robust_adaptive/weakest: {min: 30}
