# Photographs at ImageNet size, with a second pretrained network as the surrogate.
# `data` is a directory of at least 800 photographs, in the working directory or the data directory.
# docs/data.md says where to get them. The attacks are at full strength, so the slow ones get few
# images: the run takes under an hour on two cores. Raise `max_images` on a GPU.
settings:
  name: imagenet
  notebooks: ["09", "10"]
  data: photos
  eps: 4/255
  parts: {training: 150, validation: 150, calibration: 300, attacker: 0, tuning: 0, test: 200}
  model: {pretrained: resnet18.a1_in1k}
  surrogate: {pretrained: vit_small_patch16_224.augreg_in21k_ft_in1k}
  only_detectors: [fused]
  attacks:
    suites: [standard, one_step, control]
    hard_eps: [2/255, 8/255]
    max_images:
      APGD-Linf: 12
      APGD-L2: 12
      Square: 12
      Sparse: 6
      Spatial: 8
      MIFGSM-transfer: 70
      FGSM-transfer: 120
      SmallFGSM-2/255: 80
      SmallFGSM-8/255: 80
  standard: {eps: 8/255, l2_eps: 3, transfer_model: {pretrained: resnet50.a1_in1k}}
  white_box: {images: 8, steps: 20, checks: false}
  swarm: {images: 0}
