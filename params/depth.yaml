# The shallow side of the test of whether depth helps the surrogates. `make explain` runs it beside
# a deep network with as many parameters, for three seeds.
settings:
  name: depth
  notebooks: ["01", "02", "03", "04"]
  data: fashion_mnist
  parts: {training: 15000, validation: 1000, attacker: 0, calibration: 3000, tuning: 60, test: 140, rest: 3000}
  model: {architecture: dualpath, depth: 10, width: 9}
  training: {epochs: 4}
  attacks: {suites: [paper]}
  surrogates: {spaces: [pca16, pca64]}  # depth can only reach a surrogate through the activations
