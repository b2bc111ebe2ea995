# Real TOFU rows on the first blocks of a small model. docs/results.md says how the settings were chosen.
model: EleutherAI/pythia-70m
blocks: 3
data: locuslab/TOFU
authors: {forget: 2, unseen: 3, retain: 10, rows: 10}
teach: {lr: 2e-4, epochs: 16, batch_size: 10}
epochs: 16
batch_size: 5
check_every: 2
attacks: [anonact]
audit: {questions: 20, samples: 16, max_new_tokens: 4}
methods:
  - {objective: grad_diff, geometry: none, lr: 6e-5, alpha: 10}
  - {objective: grad_diff, geometry: paper, lr: 6e-5, alpha: 10}
  - {objective: grad_diff, geometry: step, lr: 6e-5, alpha: 10}
  - {objective: grad_diff, geometry: activation, lr: 2e-3, damping: 0.001, whiten: false}
  - {objective: wga, geometry: none, lr: 6e-5, alpha: 10}
  - {objective: wga, geometry: paper, lr: 6e-5, alpha: 10}
  - {objective: wga, geometry: step, lr: 6e-5, alpha: 10}
  - {objective: wga, geometry: activation, lr: 2e-3, damping: 0.001, whiten: false}
