"""Recovery and the agent. Nothing here is a public interface: use the commands."""
