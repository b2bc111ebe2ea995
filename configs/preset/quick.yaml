# Generated authors on a small model: no GPU, harness or data download.
# natural runs on its defaults. Each other setting is the best of four on other authors;
# paper and step take their baseline's. See docs/results.md.
model: EleutherAI/pythia-70m
authors: {forget: 2, unseen: 2, retain: 6, rows: 10}
teach: {lr: 1e-4, epochs: 14, batch_size: 10}
epochs: 25
batch_size: 5
check_every: 2
attacks: [anonact]
audit: {questions: 20, samples: 16, max_new_tokens: 4}
methods:
  - {objective: goal, geometry: natural}
  - {objective: grad_diff, geometry: none, lr: 1e-5, alpha: 1}
  - {objective: grad_diff, geometry: none, train_scope: linear, lr: 2e-5, alpha: 3}
  - {objective: grad_diff, geometry: paper, lr: 1e-5, alpha: 1}
  - {objective: grad_diff, geometry: step, lr: 1e-5, alpha: 1}
  - {objective: grad_diff, geometry: activation, lr: 1.5e-4, damping: 0.01, whiten: false}
  - {objective: wga, geometry: none, lr: 1e-5, alpha: 1}
  - {objective: wga, geometry: none, train_scope: linear, lr: 2e-5, alpha: 3}
  - {objective: wga, geometry: paper, lr: 1e-5, alpha: 1}
  - {objective: wga, geometry: step, lr: 1e-5, alpha: 1}
  - {objective: wga, geometry: activation, lr: 5e-4, damping: 0.001, whiten: false}
