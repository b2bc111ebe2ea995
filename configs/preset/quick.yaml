model: EleutherAI/pythia-70m
authors: {forget: 2, unseen: 2, retain: 6, rows: 10}
teach: {lr: 1e-4, epochs: 14, batch_size: 10}
epochs: 15
batch_size: 5
check_every: 2
methods:
  - {objective: wga, geometry: none, lr: 2e-5, alpha: 1}
  - {objective: wga, geometry: activation, lr: 1.5e-4}
