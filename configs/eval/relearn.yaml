# @package eval.relearn

handler: ${geounlearn:RelearnEvaluator}
output_dir: ${paths.output_dir}
data: locuslab/TOFU # or a folder
forget_split: ${oc.select:forget_split,forget10}
forget: null # a file of rows, in place of the split
lr: 1e-5
steps: 12
batch_size: 8
seed: 0
