# @package _global_

defaults:
  - override /trainer: Difference

trainer:
  args:
    learning_rate: 7e-5
