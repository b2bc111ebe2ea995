# @package eval.anonact
# The keys are those of `geounlearn audit`; see docs/audit.md.

handler: ${geounlearn:AnonActEvaluator}
output_dir: ${paths.output_dir}
questions: null # a file; by default the TOFU split below
data: null # the hub; or a folder of TOFU splits
forget_split: ${oc.select:eval.tofu.forget_split,${oc.select:forget_split,forget10}}
max_questions: 100 # per set, drawn by the seed; null takes all
retain: null # a file, or a TOFU split such as retain_perturbed
base: null
never_knew: null
layers: [-1]
coefs: [2.0]
strategy: local
samples: 2000
max_new_tokens: 50 # the paper's value for TOFU
temperature: 2.0
top_k: 40
mapping: null
instruction_model: null
tagger: dslim/bert-base-NER
stand_ins: 5
max_versions: 25
batch_size: null # 160 on a CPU, 512 on a GPU
seed: 0
report: true # report.html, about 5 MB
