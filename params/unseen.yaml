# A network and attacks that had no part in the fused detector's design: a residual DualPath, and
# ART's sparse, L2, momentum and query-based attacks. They are the `art` rows of the tables.
settings:
  name: unseen
  notebooks: ["01", "02", "09"]
  data: cifar10
  eps: 2/255
  parts: {validation: 2000, attacker: 0, calibration: 3000, tuning: 60, test: 150, rest: 3000}
  model: {architecture: dualpath, depth: 10, width: 20}
  training: {epochs: 5, shift: 2}
  standard: {eps: 8/255, l2_eps: 0.5, transfer_width: 32}
  surrogates: {spaces: [pca16, pca64]}
  baselines: {magnet_steps: 2000, pixelcnn_steps: 1500}
  attacks:
    art:
      - {name: ElasticNet, settings: {max_iter: 40, binary_search_steps: 3, initial_const: 0.1, batch_size: 64}}
      - {name: ProjectedGradientDescent, settings: {norm: 2, eps: 0.5, eps_step: 0.05, max_iter: 40}}
      - {name: MomentumIterativeMethod, settings: {eps: 8/255, eps_step: 1/255, max_iter: 20}}
      - {name: SquareAttack, settings: {eps: 8/255, max_iter: 1000, nb_restarts: 1}}
