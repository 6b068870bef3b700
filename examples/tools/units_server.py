"""An MCP server for ledger.yaml, over stdio."""

from mcp.server import MCPServer

server = MCPServer("units", log_level="WARNING")


@server.tool()
def to_pounds(kilograms: float) -> str:
    """Converts kilograms to pounds."""
    return f"{kilograms / 0.45359237:.1f}"


if __name__ == "__main__":
    server.run()
