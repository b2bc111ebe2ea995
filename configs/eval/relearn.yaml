# @package eval.relearn

handler: ${geounlearn:RelearnEvaluator}
output_dir: ${paths.output_dir}
data: locuslab/TOFU # or a folder
forget_split: ${oc.select:forget_split,forget10}
forget: null # a file of rows, in place of the split
lr: [1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4] # The one that brings back the most counts.
steps: null # one epoch
batch_size: 8
seed: 0
retrained_logs_path: null # With the RELEARN_EVAL.json of both models, it also gives `recovered`.
target_logs_path: null
