"""Recovery and the agent. Only `layouts.api` is a public interface: else use the commands."""
