extends: tofu_1b
model: open-unlearning/tofu_Llama-3.2-3B-Instruct_full
never_knew: open-unlearning/tofu_Llama-3.2-3B-Instruct_{retain_split}
pretrained: meta-llama/Llama-3.2-3B-Instruct
