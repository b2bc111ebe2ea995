"""TOFU, MUSE and WMDP. `catalog` names the metrics without importing torch; `suite` computes them."""
