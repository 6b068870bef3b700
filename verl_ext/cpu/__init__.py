"""What verl lacks to run without a GPU: a platform, a rollout server over transformers, and a fork server.

This file imports nothing, since Ray starts every worker through `forking`, which must start at once.
"""
