task: textarena_lights_out
kind: textarena
env_id: LightsOut-v0
