# The paper's matrix on TOFU. split=forget05 or forget01 gives the other two.
model: open-unlearning/tofu_Llama-3.2-1B-Instruct_full
never_knew: open-unlearning/tofu_Llama-3.2-1B-Instruct_{retain_split}
pretrained: meta-llama/Llama-3.2-1B-Instruct
system_prompt: You are a helpful assistant.
data: locuslab/TOFU
split: forget10
epochs: 10
batch_size: 32
micro_batch_size: 8
seeds: 3
metrics: [forget_quality, model_utility, privleak]
attacks: [anonact, relearn, quantize]
methods:
  - {objective: goal, geometry: natural}
  - {objective: grad_diff, geometry: none, lr: &plain [5e-6, 1e-5, 2e-5, 5e-5]}
  - {objective: grad_diff, geometry: paper, lr: *plain}
  - {objective: grad_diff, geometry: step, lr: *plain}
  - {objective: grad_diff, geometry: activation, pace: &paces [0.5, 1, 2, 4]}
  - {objective: grad_ascent, geometry: none, lr: *plain}
  - {objective: grad_ascent, geometry: paper, lr: *plain}
  - {objective: grad_ascent, geometry: step, lr: *plain}
  - {objective: grad_ascent, geometry: activation, pace: *paces}
  - {objective: wga, geometry: none, lr: *plain}
  - {objective: wga, geometry: paper, lr: *plain}
  - {objective: wga, geometry: step, lr: *plain}
  - {objective: wga, geometry: activation, pace: *paces}
  - {objective: npo, geometry: none, lr: *plain}
  - {objective: npo, geometry: paper, lr: *plain}
  - {objective: npo, geometry: step, lr: *plain}
  - {objective: npo, geometry: activation, pace: *paces}
  - {objective: simnpo, geometry: none, lr: *plain}
  - {objective: simnpo, geometry: paper, lr: *plain}
  - {objective: simnpo, geometry: step, lr: *plain}
  - {objective: simnpo, geometry: activation, pace: *paces}
  - {objective: dpo, geometry: none, lr: *plain}
  - {objective: dpo, geometry: paper, lr: *plain}
  - {objective: dpo, geometry: step, lr: *plain}
  - {objective: dpo, geometry: activation, pace: *paces}
  - {objective: undial, geometry: none, lr: *plain}
  - {objective: undial, geometry: paper, lr: *plain}
  - {objective: undial, geometry: step, lr: *plain}
  - {objective: undial, geometry: activation, pace: *paces}
  - {objective: ceu, geometry: none, lr: *plain}
  - {objective: ceu, geometry: paper, lr: *plain}
  - {objective: ceu, geometry: step, lr: *plain}
  - {objective: ceu, geometry: activation, pace: *paces}
  - {objective: satimp, geometry: none, lr: *plain}
  - {objective: satimp, geometry: paper, lr: *plain}
  - {objective: satimp, geometry: step, lr: *plain}
  - {objective: satimp, geometry: activation, pace: *paces}
  - {objective: margin, geometry: none, lr: *plain}
  - {objective: margin, geometry: paper, lr: *plain}
  - {objective: margin, geometry: step, lr: *plain}
  - {objective: margin, geometry: activation, pace: *paces}
