# The tuning bed: 2,000 rows of TOFU on a whole model, with none of forget10's authors.
extends: tofu_135m
model: distilgpt2
system_prompt: null
authors: {source: retain, forget: 10, unseen: 10, retain: 80, rows: 20}
teach: {batch_size: 16}
metrics: [forget_quality, privleak]
