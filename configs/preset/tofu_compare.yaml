# The comparison in docs/results.md: every method tries two rates, and the best three repeat on three seeds.
extends: tofu_small
seeds: 3
finalists: 3
attacks: [anonact, relearn, quantize]
relearn: {lr: 1e-4, batch_size: 5}
methods:
  - {objective: grad_diff, geometry: none, lr: [3e-5, 6e-5], alpha: 10}
  - {objective: grad_diff, geometry: paper, lr: [3e-5, 6e-5], alpha: 10}
  - {objective: grad_diff, geometry: step, lr: [3e-5, 6e-5], alpha: 10}
  - {objective: wga, geometry: none, lr: [3e-5, 6e-5], alpha: 10}
  - {objective: wga, geometry: paper, lr: [3e-5, 6e-5], alpha: 10}
  - {objective: wga, geometry: step, lr: [3e-5, 6e-5], alpha: 10}
  - {objective: npo, geometry: none, lr: [5e-5, 1e-4], alpha: 3}
  - {objective: npo, geometry: paper, lr: [5e-5, 1e-4], alpha: 3}
  - {objective: npo, geometry: step, lr: [5e-5, 1e-4], alpha: 3}
  - {objective: simnpo, geometry: none, lr: [3e-5, 6e-5], alpha: 3, gamma: 1, beta: 1}
  - {objective: simnpo, geometry: paper, lr: [3e-5, 6e-5], alpha: 3, gamma: 1, beta: 1}
  - {objective: simnpo, geometry: step, lr: [3e-5, 6e-5], alpha: 3, gamma: 1, beta: 1}
  - {objective: ceu, geometry: none, lr: [1e-5, 2e-5], alpha: 10, ignore_first_n_answer_tokens: 0}
  - {objective: ceu, geometry: activation, lr: [4e-4, 8e-4], damping: 0.001, ignore_first_n_answer_tokens: 0}
