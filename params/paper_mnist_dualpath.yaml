# DualPath at the paper's size, for a GPU. The paper gives no training recipe; this one is ours.
settings:
  name: paper_mnist_dualpath
  data: mnist
  eps: 76/255
  parts: {validation: 3000, attacker: 0, calibration: 3000, tuning: 300, test: 700}
  model: {architecture: dualpath, depth: 28, width: 160}
  training: {epochs: 50, optimiser: sgd, shift: 2, flip: false}
  standard: {l2_eps: 2, queries: 5000, transfer_width: 16}
  surrogates: {fit_size: 20000}
  baselines: {magnet_steps: 20000, pixelcnn_steps: 50000, pixelcnn_width: 96, pixelcnn_depth: 8}
  attacks: {hard_eps: [0.05, 0.1, 0.15]}
  swarm: {images: 100, queries: 10000, attacker_data: emnist_balanced}
  sieve: {steps: 1000}
  white_box: {images: 200, steps: 200, certificates: sample}
