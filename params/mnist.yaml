# The whole study on all of MNIST. Set model.shipped=false to train the network afresh.
settings:
  name: mnist
  data: mnist
  eps: 76/255
  parts: {validation: 3000, attacker: 0, calibration: 3000, tuning: 300, test: 700}
  model: {depth: 7, width: 16, shipped: true}
  training: {epochs: 12, batch_size: 256, learning_rate: 0.06, shift: 2, flip: false}
  standard: {l2_eps: 2, queries: 5000, transfer_width: 16}
  surrogates: {fit_size: 6000}
  baselines: {magnet_steps: 3000, pixelcnn_steps: 3000, pixelcnn_width: 32}
  attacks: {hard_eps: [0.05, 0.1, 0.15]}
  swarm: {images: 100, queries: 10000, attacker_data: emnist_balanced}
  sieve: {steps: 1000}
  white_box: {images: 200, steps: 80, certificates: sample}
