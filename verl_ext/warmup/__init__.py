"""`verl-ext warmup`: fine-tuning on a scripted teacher's or recorded episodes, as a start for RL."""
