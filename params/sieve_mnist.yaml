# The sieve paper's MNIST experiment: 200 zeros, each sent to the nine other digits in 1,000 steps.
settings:
  name: sieve_mnist
  notebooks: ["01", "08"]
  data: mnist
  eps: 76/255
  parts: {validation: 3000, attacker: 0, calibration: 3000, tuning: 0, test: 3000}
  model: {depth: 7, width: 16, shipped: true}
  training: {epochs: 12, batch_size: 256, learning_rate: 0.06, shift: 2, flip: false}
  attacks: {suites: [sieve, control]}
  sieve: {images: 200, source_class: 0, target: all, steps: 1000, descent_eps: [1]}
