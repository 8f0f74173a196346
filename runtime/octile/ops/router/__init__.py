"""`select_experts` and `rms_norm_select_experts`: from tokens to their chosen experts."""
