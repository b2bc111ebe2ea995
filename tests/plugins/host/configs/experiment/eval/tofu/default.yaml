# @package _global_

forget_split: forget10

eval:
  tofu:
    forget_split: ${forget_split}
