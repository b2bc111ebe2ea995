extends: tofu_1b
model: open-unlearning/tofu_Llama-3.1-8B-Instruct_full
never_knew: open-unlearning/tofu_Llama-3.1-8B-Instruct_{retain_split}
micro_batch_size: 4
gradient_checkpointing: true
pretrained: meta-llama/Llama-3.1-8B-Instruct
