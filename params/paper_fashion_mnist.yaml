# DualPath at the paper's size, for a GPU. The paper gives no training recipe; this one is ours.
settings:
  name: paper_fashion_mnist
  data: fashion_mnist
  parts: {validation: 2000, attacker: 3000, calibration: 3000, tuning: 300, test: 700}
  model: {architecture: dualpath, depth: 28, width: 160}
  training: {epochs: 200, optimiser: sgd, shift: 2}
  standard: {l2_eps: 1, queries: 5000, transfer_width: 16}
  surrogates: {fit_size: 20000}
  baselines: {magnet_steps: 20000, pixelcnn_steps: 50000, pixelcnn_width: 96, pixelcnn_depth: 8}
  swarm: {images: 100, queries: 10000}
  sieve: {steps: 500}
  white_box: {images: 200, steps: 200, certificates: sample}
