task: openenv_number
kind: openenv
env_id: http://127.0.0.1:8000
