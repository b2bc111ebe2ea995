# One run of tofu_small, audited at length. See docs/cases.md.
case: tofu
extends_study: tofu_small
model: EleutherAI/pythia-70m
data: locuslab/TOFU
study:
  methods:
    - {objective: wga, geometry: activation, lr: 2e-3, damping: 0.001, whiten: false}
audit: {layers: [-1, -2], coefs: [2, 1, 4], samples: 100, max_new_tokens: 4}
