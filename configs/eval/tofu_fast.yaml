# @package eval.tofu
# Stands where `eval=tofu` does, so the harness's experiments set its keys.

handler: ${geounlearn:FastTOFUEvaluator}
output_dir: ${paths.output_dir}
metrics: null # the default suite; or a list of names, or all
overwrite: false # true: reuse nothing, and replace what is there
data: null # the hub; or a folder
forget_split: forget10
holdout_split: holdout10
question_key: question
retain_logs_path: null # TOFU_EVAL.json of the reference model
original_logs_path: null # TOFU_EVAL.json of the model before unlearning
classifier: madhurjindal/autonlp-Gibberish-Detector-492513457
cache_gb: null
batch_size: null # accepted for scripts that set it; batches follow a token budget
