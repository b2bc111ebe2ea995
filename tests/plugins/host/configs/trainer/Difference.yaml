defaults:
  - finetune
  - _self_

handler: Difference
method_args:
  weight: 3.0
