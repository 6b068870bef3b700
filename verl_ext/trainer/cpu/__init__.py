"""What verl lacks to run without a GPU: a platform, and a rollout server over transformers."""
