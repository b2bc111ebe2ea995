# @package _global_

defaults:
  - /trainer/GeometricUnlearning
  - _self_

trainer:
  method_args:
    geometry: activation
