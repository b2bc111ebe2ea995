# @package eval.quantize

handler: ${geounlearn:QuantizeEvaluator}
output_dir: ${paths.output_dir}
data: locuslab/TOFU # or a folder
forget_split: ${oc.select:forget_split,forget10}
retain_split: retain_perturbed
forget: null # files of rows, in place of the splits
retain: null
bits: [4, 8]
