# The sieve paper's ImageNet experiment: photographs pushed toward "ostrich" (class 9).
# `data` is a directory of at least 200 photographs, in the working directory or the data directory.
# The paper attacks 1,000 images for 500 steps; these sizes suit a laptop.
settings:
  name: sieve_imagenet
  notebooks: ["08"]
  data: photos
  parts: {training: 0, validation: 0, attacker: 0, calibration: 60, tuning: 0, test: 140}
  model: {pretrained: resnet18.a1_in1k}
  attacks: {suites: [sieve, control]}
  sieve: {images: 100, target: 9, steps: 50, descent_eps: [1], sign_eps: [8/255]}
