# Real TOFU rows on the first blocks of a small model. Every method tries four settings on the tuning rows.
model: EleutherAI/pythia-70m
blocks: 3
data: locuslab/TOFU
authors: {forget: 2, unseen: 3, retain: 10, rows: 10}
teach: {lr: 2e-4, epochs: 16, batch_size: 10}
epochs: 20
batch_size: 5
check_every: 2
methods:
  - {objective: wga, geometry: none, lr: 2e-5, alpha: 1}
