# The whole study on all of CIFAR-10. Set model.shipped=false to train the network afresh.
settings:
  name: cifar10
  data: cifar10
  eps: 2/255
  parts: {validation: 2000, attacker: 0, calibration: 3000, tuning: 300, test: 700}
  model: {architecture: airbench, depth: 7, width: 64, shipped: true}
  training: {epochs: 16, batch_size: 256, learning_rate: 0.06, shift: 2}
  standard: {eps: 8/255, l2_eps: 0.5, queries: 5000, transfer_width: 32}
  surrogates: {fit_size: 6000, spaces: [pca16, pca32, pca64]}  # as in the paper, activations only
  baselines: {magnet_steps: 3000, pixelcnn_steps: 3000, pixelcnn_width: 32}
  swarm: {images: 100, queries: 10000, eps: 8/255, block: 8, attacker_data: stl10}
  sieve: {steps: 500, descent_eps: [1, 8/255]}
  white_box: {images: 200, steps: 80, certificates: sample}
