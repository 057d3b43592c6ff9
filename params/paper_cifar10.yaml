# DenseNet at the paper's size, for a GPU. The paper gives no training recipe; this one is ours.
settings:
  name: paper_cifar10
  data: cifar10
  eps: 2/255
  parts: {validation: 2000, attacker: 0, calibration: 3000, tuning: 300, test: 700}
  model: {architecture: densenet, depth: 40, width: 12}
  training: {epochs: 300, batch_size: 64, optimiser: sgd, shift: 4}
  standard: {eps: 8/255, l2_eps: 0.5, queries: 5000, transfer_width: 32}
  surrogates: {fit_size: 20000, spaces: [pca16, pca32, pca64]}
  baselines: {magnet_steps: 20000, pixelcnn_steps: 50000, pixelcnn_width: 96, pixelcnn_depth: 8}
  swarm: {images: 100, queries: 10000, eps: 8/255, block: 8, attacker_data: stl10}
  sieve: {steps: 500, descent_eps: [1, 8/255]}
  white_box: {images: 200, steps: 200, certificates: sample}
