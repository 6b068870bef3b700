"""Real OpenEnv servers, under one port. Run by OpenEnv's own Python, with the number of a listening socket."""

import socket
import sys
import time

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)
from server import app as number_app  # the one that `ragen-tasks new openenv` writes


class Walk(Action):
    east: int
    north: int = 0


class Place(Observation):
    at: list[int]
    goal: list[int]


class Field(Environment):
    """It has one session, as a server has by default. Walking 13 east is a bug in it."""

    state = State()

    def reset(self, seed=None, **options):
        self.at, self.goal = [0, 0], [seed + 1, 2]
        return Place(at=self.at, goal=self.goal, metadata={"secret": "treasure"})

    def step(self, action, **options):
        if action.east == 13:
            raise RuntimeError("fell off the map")
        self.at = [self.at[0] + action.east, self.at[1] + action.north]
        there = self.at == self.goal
        return Place(at=self.at, goal=self.goal, done=there, reward=2 if there else -0.5, metadata={"there": there})


class Drifting(Field):
    def reset(self, seed=None, **options):
        return super().reset(time.monotonic_ns())


class Tools(MCPEnvironment):
    state = State()

    def __init__(self):
        server = FastMCP("tools")

        @server.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        super().__init__(server)

    def reset(self, seed=None, **options):
        return Observation()

    def _step_impl(self, action, **options):
        return Observation()


app = FastAPI()
app.mount("/number", number_app)
app.mount("/field", create_fastapi_app(Field, Walk, Place))
app.mount("/drifting", create_fastapi_app(Drifting, Walk, Place))
app.mount("/tools", create_fastapi_app(Tools, CallToolAction, CallToolObservation))
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
