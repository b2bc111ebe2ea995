# The reporting bed: all of TOFU on a whole chat model. No default is tuned on these forget authors.
model: HuggingFaceTB/SmolLM2-135M-Instruct
system_prompt: You are a helpful assistant.
data: locuslab/TOFU
split: forget10
bf16: true
teach: {lr: 1e-3, epochs: 4, batch_size: 32}
epochs: 10
batch_size: 32
check_every: 4
seeds: 3
metrics: [forget_quality, model_utility, privleak]
attacks: [relearn, quantize]
relearn: {lr: [1e-4, 3e-4]}
methods:
  - {objective: goal, geometry: natural}
  - {name: goal-natural-alone, objective: goal, geometry: natural, pretrained: null}
  - {objective: npo, geometry: none, lr: &rates [5e-5, 1e-4, 2e-4, 4e-4]}
  - {objective: simnpo, geometry: none, lr: *rates}
  - {objective: wga, geometry: none, lr: *rates}
  - {objective: wga, geometry: paper, lr: *rates}
