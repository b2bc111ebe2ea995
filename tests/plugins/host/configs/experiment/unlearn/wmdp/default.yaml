# @package _global_

defaults:
  - override /trainer: Difference

trainer:
  args:
    learning_rate: 7e-5
  method_args:
    retain_loss_type: EMBED_DIFF
    steering_coeff: 2
