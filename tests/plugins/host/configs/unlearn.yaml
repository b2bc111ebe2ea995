defaults:
  - trainer: Difference
  - experiment: null
  - _self_
