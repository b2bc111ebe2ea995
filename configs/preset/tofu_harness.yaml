# The harness's RMU, PDU and NPO beside the paper's GU and our default, on a model that one CPU core can train.
model: EleutherAI/pythia-70m
blocks: 2
data: locuslab/TOFU
authors: {forget: 2, unseen: 2, retain: 4, rows: 10, facts: 10}
teach: {lr: 2e-4, epochs: 12, batch_size: 10}
epochs: 5
batch_size: 5
check_every: 2
stop_at: 0.15
seeds: 3
trials: 3
forget_axis: forget_quality
retain_axis: model_utility
metrics: [privleak]
attacks: [relearn, quantize]
relearn: {lr: 1e-4, batch_size: 5}
quantize: {bits: 4}
methods:
  - {objective: goal, geometry: natural}
  - {objective: npo, lr: &rates {low: 2e-5, high: 1e-4, log: true}}
  - {trainer: RMU, lr: {low: 5e-5, high: 2.5e-4, log: true}, module_regex: 'gpt_neox\.layers\.1', steering_coeff: 20}
  - {trainer: PDU, lr: *rates, retain_loss_eps: 0.3, alpha: 100, dual_step_size: 5, dual_warmup_epochs: 1}
  - {objective: npo, geometry: paper, lr: *rates}
