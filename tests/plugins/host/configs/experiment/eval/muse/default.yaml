# @package _global_

forget_split: forget

eval:
  muse:
    data_split: News
