# @package _global_

defaults:
  - /experiment/unlearn/tofu/default
  - _self_
  - override /trainer: ActivationGU

trainer:
  args:
    learning_rate: ${geounlearn_rate:${trainer.method_args.geometry}}
