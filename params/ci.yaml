# The smallest real run: every notebook, attack and detector, on too few images to trust the rates.
settings:
  name: ci
  parts: {training: 2000, validation: 200, calibration: 200, attacker: 300, tuning: 16, test: 24, rest: 100}
  model: {depth: 4}
  training: {epochs: 3}
  attacks: {cw_steps: 40, universal_images: 25, universal_passes: 2}
  standard: {steps: 10, queries: 50, transfer_epochs: 1}
  surrogates: {fit_size: 300}
  baselines: {magnet_steps: 150, pixelcnn_steps: 40, pixelcnn_width: 8, pixelcnn_depth: 1, robust_surrogate_steps: 80}
  swarm: {images: 5, queries: 300}
  sieve: {images: 12, steps: 60}
  white_box: {images: 4, steps: 10, certificates: 4}
