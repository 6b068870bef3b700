"""`verl-ext warmup`: fine-tuning on a scripted teacher's episodes, so that RL has actions to choose among."""
