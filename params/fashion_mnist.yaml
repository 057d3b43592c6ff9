# The whole study on all of Fashion-MNIST. Set model.shipped=false to train the network afresh.
settings:
  name: fashion_mnist
  data: fashion_mnist
  parts: {validation: 2000, attacker: 3000, calibration: 3000, tuning: 300, test: 700}
  model: {depth: 8, width: 32, shipped: true}
  training: {epochs: 20, batch_size: 256, learning_rate: 0.06}
  standard: {l2_eps: 1, queries: 5000, transfer_width: 16}
  surrogates: {fit_size: 6000}
  baselines: {magnet_steps: 3000, pixelcnn_steps: 3000, pixelcnn_width: 32}
  swarm: {images: 100, queries: 10000}
  sieve: {steps: 500}
  white_box: {images: 200, steps: 80, certificates: sample}
