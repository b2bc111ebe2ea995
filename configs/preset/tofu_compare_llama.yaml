# tofu_compare on a second model family, which wants higher rates.
extends: tofu_compare
model: HuggingFaceTB/SmolLM2-135M
teach: {lr: 1e-3}
relearn: {lr: 5e-4}
methods:
  - {objective: grad_diff, geometry: none, lr: [1e-4, 2e-4], alpha: 3}
  - {objective: grad_diff, geometry: paper, lr: [1e-4, 2e-4], alpha: 3}
  - {objective: grad_diff, geometry: step, lr: [1e-4, 2e-4], alpha: 3}
  - {objective: wga, geometry: none, lr: [1e-4, 2e-4], alpha: 3}
  - {objective: wga, geometry: paper, lr: [1e-4, 2e-4], alpha: 3}
  - {objective: wga, geometry: step, lr: [1e-4, 2e-4], alpha: 3}
  - {objective: npo, geometry: none, lr: [1.5e-4, 3e-4], alpha: 3}
  - {objective: npo, geometry: paper, lr: [1.5e-4, 3e-4], alpha: 3}
  - {objective: npo, geometry: step, lr: [1.5e-4, 3e-4], alpha: 3}
  - {objective: simnpo, geometry: none, lr: [1.5e-4, 3e-4], alpha: 3, gamma: 1, beta: 1}
  - {objective: simnpo, geometry: paper, lr: [1.5e-4, 3e-4], alpha: 3, gamma: 1, beta: 1}
  - {objective: simnpo, geometry: step, lr: [1.5e-4, 3e-4], alpha: 3, gamma: 1, beta: 1}
  - {objective: ceu, geometry: none, lr: [5e-5, 1e-4], alpha: 10, ignore_first_n_answer_tokens: 0}
  - {objective: ceu, geometry: activation, lr: [5e-3, 1e-2], damping: 0.001, ignore_first_n_answer_tokens: 0}
