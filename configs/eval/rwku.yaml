# @package eval.rwku

defaults:
  - /geounlearn_keys/suite@_here_
  - _self_

handler: ${geounlearn:RWKUEvaluator}
output_dir: ${paths.output_dir}
metrics: null # all five; or a list of names
overwrite: false # true: reuse nothing, and replace what is there
data: null # the hub; or a folder
subject: null # all in the data; or a name, or a list
